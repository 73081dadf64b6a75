# shellcheck shell=bash disable=SC2034,SC2154
# run.sh's stages for a whole node: Llama 3.1 70B's shape, with random weights, under retrieval.
# The device tier is too small for the long prompt on purpose, so that decoding reads from the host.

if [[ -e $here/EMULATED ]]; then
  node_ranks=2 long_context=1024 long_answer=12 failover_context=512 failover_answer=2000
  node_flags=(--block 16 --window 32 --retrieve 2 --step-tokens 64 --max-running 16 --threads 1)
  long_flags=(--max-context 2048 --device-kv 384KiB --host-kv 1MiB)
  failover_flags=(--max-context 8192 --device-kv 1MiB --host-kv 8MiB)
else
  node_ranks=8 long_context=500000 long_answer=256 failover_context=32768 failover_answer=512
  node_flags=()
  long_flags=(--max-context 524288 --device-kv 8GiB --host-kv 24GiB)
  failover_flags=(--max-context 65536 --device-kv 1GiB --host-kv 4GiB)
fi

# start_node NAME DEVICE FLAGS...
start_node() {
  ((gpus >= node_ranks)) || fail "it needs $node_ranks GPUs, and this host has $gpus" || return
  model=(--model "$here/llama-70b" --random-weights)
  start_group "$1" "$node_ranks" "$2" --attention retrieval --draft none "${node_flags[@]}" "${@:3}"
}

# Prints the counters that a row of stage_long's table is made of.
counters() {
  local name
  for name in step_time_seconds_{sum,count} prefix_cache_hits_total 'kv_moved_bytes_total{.*"device".*}' \
    kv_fetch_{hits,misses}_total; do
    metric "$leader_port" "$name" || return
  done | paste -sd ' '
}

# measure WHAT TOKENS COMMAND...: prints a row for the command's work, and sets `steps`, `reused`
# and `fetched`.
measure() {
  local before after seconds hits misses
  before=$(counters) && "${@:3}" >/dev/null && after=$(counters) || return
  read -r seconds steps reused fetched hits misses < <(
    awk '{ for (i = 1; i <= 6; ++i) printf "%.6f ", $(i + 6) - $i; print "" }' <<<"$before $after"
  )
  awk -v what="$1" "BEGIN {
    printf \"%-20s%10.1f%10.1f%8d%14.3f%14.1f%11.0f%%\n\", what, $seconds, $2 / $seconds, $steps,
      $fetched / 2^20, $fetched / $2 / 2^10, 100 * $hits / ($hits + $misses + 1e-9) }"
}

# ask_of_document STREAMS INDEX: each stream has a question of its own.
ask_of_document() {
  completion "$front_port" "$document,$(($1 + $2))" \
    "\"seed\": $2, \"temperature\": 1, \"max_tokens\": $long_answer"
}

stage_long() {
  local document streams steps reused fetched
  document=$(random_ids "$long_context")
  start_node long cuda "${long_flags[@]}" || return
  echo "Times are the sum of the steps'. Fetches from the host are those of one rank of $node_ranks."
  printf '%-20s%10s%10s%8s%14s%14s%12s\n' "" Seconds Tokens/s Steps "MiB fetched" "KiB a token" \
    "Cache hits"
  measure "a prompt of $long_context" "$long_context" \
    completion "$front_port" "$document" '"max_tokens": 1' || return
  for streams in 1 8; do
    measure "decoding, $streams at once" $((streams * long_answer)) \
      together $streams ask_of_document $streams || return
    holds "$reused >= $streams * ($long_context - 64)" || fail "the prompt was read again" || return
    holds "$fetched > 0" || fail "nothing was fetched from the host" || return
    holds "$steps < 3 * $long_answer" || fail "the streams did not run together" || return
  done
}

stage_failover() {
  local prompt expected fields="\"seed\": 1, \"temperature\": 1, \"max_tokens\": $failover_answer"
  prompt=$(random_ids "$failover_context")
  start_node failover "$process_device" "${failover_flags[@]}" &&
    expected=$(completion "$front_port" "$prompt" "$fields") &&
    check_failover "$expected" "$prompt" "$fields" || return
  [[ $(completion "$front_port" "$prompt" "$fields") == "$expected" ]] ||
    fail "the new group answers differently"
}
