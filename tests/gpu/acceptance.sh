# shellcheck shell=bash disable=SC2154
# run.sh's stages for a whole node: Llama 3.1 70B's shape, with random weights, under retrieval.
# The device tier is too small for the long prompt on purpose, so that decoding reads from the host.

if [[ -e $here/EMULATED ]]; then
  node_ranks=2 long_context=1024 long_answer=12 failover_context=512 failover_answer=2000
  node_flags=(--block 16 --window 32 --retrieve 2 --step-tokens 64 --max-running 16 --threads 1)
  long_flags=(--max-context 2048 --device-kv 256KiB --host-kv 1MiB)
  failover_flags=(--max-context 8192 --device-kv 1MiB --host-kv 8MiB)
else
  node_ranks=8 long_context=500000 long_answer=256 failover_context=32768 failover_answer=512
  node_flags=()
  long_flags=(--max-context 524288 --device-kv 8GiB --host-kv 24GiB)
  failover_flags=(--max-context 65536 --device-kv 1GiB --host-kv 4GiB)
fi

random_ids() {
  awk -v count="$1" 'BEGIN { srand(1); while (count--) print int(256 * rand()) }' | paste -sd,
}

# start_rank NAME RANK: of the group that start_node made.
start_rank() { start "$1" worker "${worker_flags[@]}" --rank "$2" --leader "$leader"; }

# start_node NAME DEVICE FLAGS...: a process for each rank, behind a coordinator. Sets the HTTP ports
# `leader_port` and `front_port`, and `last_rank` to the process id of that rank.
start_node() {
  local rank shape=(--model "$here/llama-70b" --random-weights)
  worker_flags=("${shape[@]}" --device "$2" --tp "$node_ranks" --attention retrieval --draft none
    "${node_flags[@]}" "${@:3}")
  ((gpus >= node_ranks)) || fail "it needs $node_ranks GPUs, and this host has $gpus" || return
  if [[ $2 == "$process_device" ]]; then
    start "$1-rank-0" worker "${worker_flags[@]}" --rank 0 || return
    leader=$address leader_port=$http_port
    for ((rank = 1; rank < node_ranks; ++rank)); do start_rank "$1-rank-$rank" $rank || return; done
    last_rank=$server
  else
    echo "DID NOT RUN: ranks as processes; on the emulator they are threads"
    start "$1-ranks" worker "${worker_flags[@]}" || return
    leader=$address leader_port=$http_port
  fi
  start "$1-coordinator" coordinator "${shape[@]}" --workers "$leader" --failover-wait 20m || return
  front_port=$http_port
  within 900 "the group to form" healthy "$front_port"
}

healthy() { http "$1" /health &>/dev/null; }
unhealthy() { ! healthy "$1" && http "$1" /live &>/dev/null; }

# within SECONDS WHAT COMMAND...: until the command succeeds. It gives up at once if a server ends.
within() {
  local deadline=$((SECONDS + $1)) pid
  until "${@:3}"; do
    for pid in "${!log_of[@]}"; do
      kill -0 "$pid" 2>/dev/null ||
        fail "while waiting for $2, a server ended: $(tail -n 3 "${log_of[$pid]}")" || return
    done
    ((SECONDS < deadline)) || fail "waited $1 s in vain for $2" || return
    sleep 0.02
  done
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

# ask_together STREAMS: each asks its own question of the document.
ask_together() {
  local stream pid pids=() status=0
  for ((stream = 0; stream < $1; ++stream)); do
    completion "$front_port" "$document,$(($1 + stream))" \
      "\"seed\": $stream, \"max_tokens\": $long_answer" &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid" || status=1; done
  return $status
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
    measure "decoding, $streams at once" $((streams * long_answer)) ask_together $streams || return
    holds "$reused >= $streams * ($long_context - 64)" || fail "the prompt was read again" || return
    holds "$fetched > 0" || fail "nothing was fetched from the host" || return
    holds "$steps < 3 * $long_answer" || fail "the streams did not run together" || return
  done
}

stage_failover() {
  local ask expected generated interrupted killed_at
  [[ $process_device == cuda ]] || echo "DID NOT RUN: on CUDA; these ranks are on the CPU"
  start_node failover "$process_device" --exact "${failover_flags[@]}" || return
  ask=(completion "$front_port" "$(random_ids "$failover_context")"
    "\"seed\": 1, \"max_tokens\": $failover_answer")
  expected=$("${ask[@]}") && generated=$(metric "$front_port" generation_tokens_total) || return

  "${ask[@]}" >"$results/failover.interrupted.txt" &
  interrupted=$!
  within 300 "the answer to begin" \
    counts_more "$front_port" generation_tokens_total "$generated" || return
  disown "$last_rank" # Or bash reports its death, which reads like a failure.
  kill -KILL "$last_rank"
  unset "log_of[$last_rank]"
  killed_at=$SECONDS
  within 60 "the leader to turn unhealthy" unhealthy "$leader_port" &&
    within 60 "the coordinator to turn unhealthy" unhealthy "$front_port" || return
  echo "Rank $((node_ranks - 1)) was killed. Unhealthy after $((SECONDS - killed_at)) s."

  start_rank failover-replacement $((node_ranks - 1)) &&
    within 900 "the group to form again" healthy "$front_port" || return
  echo "Healthy again after $((SECONDS - killed_at)) s."
  wait $interrupted || return
  counts_more "$leader_port" group_formations_total 1 || fail "the group never broke up" || return
  counts_more "$front_port" request_migrations_total 0 ||
    fail "the answer ended before the rank was killed" || return
  [[ $(<"$results/failover.interrupted.txt") == "$expected" ]] ||
    fail "the interrupted answer changed" || return
  [[ $("${ask[@]}") == "$expected" ]] || fail "the new group answers differently" || return
  echo "The interrupted answer and a new one have the first one's tokens and log-probabilities."
}
