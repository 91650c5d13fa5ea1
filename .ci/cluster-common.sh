# shellcheck shell=bash
# What the cluster checks share: a token, and processes that end with the script.
source .ci/tools.sh
COLI_CLUSTER_TOKEN=$("${COLI:?set it to the coli binary}" cluster token)
export COLI_CLUSTER_TOKEN COLI_STATE_DIR=$scratch/state
export COLI_MODEL=${COLI_INT4_MODEL:?set it to Granite in int4}
# A prefix for commands on the coordinator's machine, and its address there.
at_coordinator=()
host=127.0.0.1
workers=()

stop_workers() {
  ((${#workers[@]} > 0)) || return 0
  { kill -9 "${workers[@]}"; wait "${workers[@]}"; } 2>/dev/null || true
  workers=()
}

clean_up() {
  local status=$?
  [ "$status" = 0 ] || tail -n 20 "$scratch"/*.log >&2
  mapfile -t workers < <(jobs -p)
  stop_workers
  rm -rf "$scratch"
}
trap clean_up EXIT

# expect TOKENS FLAGS...: makes that many ids, and their logits from a single process.
expect() {
  echo "[$(seq -s, 1000 37 $((1000 + 37 * ($1 - 1))))]" >"$scratch/tokens.json"
  shift
  "$COLI" score --tokens "$scratch/tokens.json" --logits "$scratch/expected.f32" "$@" >"$scratch/alone.log" 2>&1
}

# coordinate FLAGS...: starts scoring those ids, and sets $address.
coordinate() {
  rm -f "$scratch/logits.f32"
  : >"$scratch/coordinator.log"
  "${at_coordinator[@]}" "$COLI" score --tokens "$scratch/tokens.json" --logits "$scratch/logits.f32" --json \
    --cluster-listen "$host:${port:-0}" --no-local-experts "$@" >"$scratch/result.json" 2>"$scratch/coordinator.log" &
  coordinator=$!
  eventually grep -q 'cluster listening on' "$scratch/coordinator.log"
  address=$(sed -n 's/.*cluster listening on //p' "$scratch/coordinator.log")
}

# start_worker NAME FLAGS...: on the machine that the prefix $at_worker leads to.
start_worker() {
  local name=$1
  shift
  ${at_worker:-} "$COLI" worker --coordinator "$address" --name "$name" --store "$scratch/$name" "$@" \
    2>"$scratch/$name.log" &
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
  cmp "$scratch/expected.f32" "$scratch/logits.f32"
  grep -Eq "\"remote_share\":$share" "$scratch/result.json" || { cat "$scratch/result.json" >&2; return 1; }
  echo "ok: $1 ($(grep -Eo '"(prefill|decode)_tok_s":[0-9]+' "$scratch/result.json" | tr -d '"'))"
}
