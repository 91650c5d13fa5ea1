# shellcheck shell=bash
# Installs what a check needs, once, and gives it a scratch folder. Source it from the root.

tools=${COLI_CI_TOOLS:-$PWD/target/ci-tools}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$tools"

debian_packages() {
  dpkg --status "$@" &>/dev/null && return
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null
}

# The first argument names the environment, whose programs are put on the path.
conda_packages() {
  local prefix=$tools/$1
  [[ -d $prefix/bin ]] || micromamba create --quiet --yes --prefix "$prefix" -c conda-forge "${@:2}"
  export CONDA_PREFIX=$prefix PATH=$prefix/bin:$PATH
}

python_packages() {
  [[ -d $tools/venv ]] || python3 -m venv "$tools/venv"
  PATH=$tools/venv/bin:$PATH
  pip install --quiet --disable-pip-version-check "$@"
}

# Makes a folder that holds the tiny model with a tokenizer.
tiny_model() {
  mkdir -p "$1"
  cp tests/fixtures/{granitemoe,tiny-chat}/* "$1"
}

fail() { echo "FAILED: $*" >&2; exit 1; }

eventually() {
  local deadline=$((SECONDS + 120))
  until "$@" &>/dev/null; do
    ((SECONDS < deadline)) || fail "waited in vain for: $*"
    sleep 0.3
  done
}
