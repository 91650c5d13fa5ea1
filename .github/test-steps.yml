# The release workflow runs these steps on each platform, before it builds that platform's archive.
- name: Test
  shell: bash
  run: |
    rustup toolchain install stable --profile minimal --no-self-update
    rustup default stable
    cargo test --workspace --locked --no-fail-fast
