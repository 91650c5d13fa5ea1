# shellcheck shell=bash
# What the cluster checks share: a scratch folder, a token, and processes that end with the script.
set -euo pipefail
COLI=$(realpath "${COLI:?set it to the coli binary}")
GRANITE=ibm-granite/granite-3.1-1b-a400m-instruct
work=$(mktemp -d)
COLI_CLUSTER_TOKEN=$("$COLI" cluster token)
export COLI_CLUSTER_TOKEN GRANITE
# A prefix for commands on the coordinator's machine, and its address there.
at_coordinator=()
host=127.0.0.1
workers=()

stop_workers() {
  for worker in "${workers[@]}"; do kill -9 "$worker" 2>/dev/null || true; done
  wait "${workers[@]}" 2>/dev/null || true
  workers=()
}

clean_up() {
  local status=$?
  [ "$status" = 0 ] || tail -n 20 "$work"/*.log >&2
  mapfile -t workers < <(jobs -p)
  stop_workers
  rm -rf "$work"
}
trap clean_up EXIT

# eventually COMMAND...: retries for two minutes.
eventually() {
  local deadline=$((SECONDS + 120))
  until "$@"; do
    [ "$SECONDS" -lt "$deadline" ] || { echo "gave up waiting for: $*" >&2; return 1; }
    sleep 0.05
  done
}

# expect TOKENS FLAGS...: makes that many ids, and their logits from a single process.
expect() {
  echo "[$(seq -s, 1000 37 $((1000 + 37 * ($1 - 1))))]" >"$work/tokens.json"
  shift
  "$COLI" score --tokens "$work/tokens.json" --logits "$work/expected.f32" "$@" >"$work/alone.log" 2>&1
}

# coordinate FLAGS...: starts scoring those ids, and sets $address.
coordinate() {
  rm -f "$work/logits.f32"
  : >"$work/coordinator.log"
  "${at_coordinator[@]}" "$COLI" score --tokens "$work/tokens.json" --logits "$work/logits.f32" --json \
    --cluster-listen "$host:${port:-0}" --no-local-experts "$@" >"$work/result.json" 2>"$work/coordinator.log" &
  coordinator=$!
  eventually grep -q 'cluster listening on' "$work/coordinator.log"
  address=$(sed -n 's/.*cluster listening on //p' "$work/coordinator.log")
}

# start_worker NAME FLAGS...: on the machine that the prefix $at_worker leads to.
start_worker() {
  local name=$1
  shift
  ${at_worker:-} "$COLI" worker --coordinator "$address" --name "$name" --store "$work/$name" "$@" \
    2>"$work/$name.log" &
  workers+=($!)
}

is_under_way() {
  "${at_coordinator[@]}" "$COLI" cluster status --json --coordinator "$address" | grep -q '"expert_calls":[1-9]'
}

# same_logits WHAT all|some: checks the answer, and how much of it came from workers.
same_logits() {
  local share='1\.0'
  [ "$2" = all ] || share='(0\.0*[1-9]|[1-9][.0-9]*e-)'
  wait "$coordinator"
  cmp "$work/expected.f32" "$work/logits.f32"
  grep -Eq "\"remote_share\":$share" "$work/result.json" || { cat "$work/result.json" >&2; return 1; }
  echo "ok: $1 ($(grep -Eo '"(prefill|decode)_tok_s":[0-9]+' "$work/result.json" | tr -d '"'))"
}
