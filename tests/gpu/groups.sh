# shellcheck shell=bash disable=SC2034,SC2154
# run.sh's stages for several ranks, and groups of processes for them.

if [[ -e $here/EMULATED ]]; then
  process_device=cpu # The emulated NCCL joins only threads.
  group_answer=3000
else
  process_device=cuda
  group_answer=300
fi

need_two_gpus() { ((gpus >= 2)) || skip "it needs two GPUs, and this host has one"; }

# start_rank NAME RANK: of the group that start_group made. NCCL refuses two ranks on one GPU of one
# host, so ranks that share a GPU each claim a host of their own.
start_rank() {
  local environment=("${environment[@]}" ${shares_gpu:+"NCCL_HOSTID=rank-$2"})
  start "$1" worker "${worker_flags[@]}" --rank "$2" ${leader:+--leader "$leader"}
}

# start_group NAME RANKS DEVICE FLAGS...: a process for each rank behind a coordinator, all for the
# array `model`. Sets the HTTP ports `leader_port` and `front_port`, and `last_rank`, a process id.
start_group() {
  local rank
  group_name=$1 group_ranks=$2 leader=""
  worker_flags=("${model[@]}" --tp "$2" --device "$3" "${@:4}")
  if [[ $3 == "$process_device" ]]; then
    [[ $3 == cuda ]] || echo "DID NOT RUN: on CUDA; these ranks are on the CPU"
    start_rank "$1-rank-0" 0 || return
    leader=$address leader_port=$http_port
    for ((rank = 1; rank < $2; ++rank)); do start_rank "$1-rank-$rank" $rank || return; done
    last_rank=$server
  else
    echo "DID NOT RUN: ranks as processes; on the emulator they are threads"
    start "$1-ranks" worker "${worker_flags[@]}" || return
    leader=$address leader_port=$http_port
  fi
  start "$1-coordinator" coordinator "${model[@]}" --workers "$leader" --failover-wait 20m || return
  front_port=$http_port
  within 900 "the group to form" healthy "$front_port"
}

# check_failover EXPECTED IDS FIELDS: kills the group's last rank during that completion.
check_failover() {
  local generated interrupted killed_at answer=$results/$group_name.interrupted.answers
  generated=$(metric "$front_port" generation_tokens_total) || return
  completion "$front_port" "$2" "$3" >"$answer" &
  interrupted=$!
  within 300 "the answer to begin" \
    counts_more "$front_port" generation_tokens_total "$generated" || return
  disown "$last_rank" # Or bash reports its death, which reads like a failure.
  kill -KILL "$last_rank"
  unset "log_of[$last_rank]"
  killed_at=$SECONDS
  within 60 "the leader to turn unhealthy" unhealthy "$leader_port" &&
    within 60 "the coordinator to turn unhealthy" unhealthy "$front_port" || return
  echo "Rank $((group_ranks - 1)) was killed. Unhealthy after $((SECONDS - killed_at)) s."

  start_rank "$group_name-replacement" $((group_ranks - 1)) &&
    within 900 "the group to form again" healthy "$front_port" || return
  echo "Healthy again after $((SECONDS - killed_at)) s."
  wait $interrupted || return
  counts_more "$leader_port" group_formations_total 1 || fail "the group never broke up" || return
  counts_more "$front_port" request_migrations_total 0 ||
    fail "the answer ended before the rank was killed" || return
  [[ $(<"$answer") == "$1" ]] || fail "the interrupted answer changed" || return
  echo "The interrupted answer kept its tokens and log-probabilities."
}

# check_two_processes NAME FLAGS...: with graphs and draft trees, they must give one plain rank's
# bits. Leaves the group running, and sets `prompt`, `fields` and `expected`.
check_two_processes() {
  local flags=(--device-kv 16MiB --host-kv 0 --threads 1 "${@:2}")
  model=(--model "$here/checkpoints/qwen3")
  prompt=$(random_ids 200) fields="$repetitive, \"max_tokens\": $group_answer"
  start "$1-one-rank" serve "${model[@]}" "${flags[@]}" --device "$process_device" --draft none &&
    within 900 "one rank" logged ready &&
    expected=$(completion "$http_port" "$prompt" "$fields") || return
  stop_children
  start_group "$1" 2 "$process_device" "${flags[@]}" --draft-nodes 4 || return
  [[ $(completion "$front_port" "$prompt" "$fields") == "$expected" ]] ||
    fail "two ranks answer otherwise than one" || return
  counts_more "$leader_port" spec_decode_num_accepted_tokens_total 0 ||
    fail "the group accepted no draft" || return
  echo "Two ranks give one rank's tokens and log-probabilities."
}

stage_shared() {
  [[ $process_device == cpu ]] || need_library libnccl.so.2 NCCL
  # Only sockets on loopback: every other transport needs a GPU for each rank, or a real network.
  shares_gpu=yes
  environment+=('NCCL_SOCKET_IFNAME==lo' NCCL_SOCKET_FAMILY=AF_INET NCCL_NET=Socket NCCL_IB_DISABLE=1
    NCCL_NET_PLUGIN=none NCCL_MNNVL_ENABLE=0 NCCL_NVLS_ENABLE=0 NCCL_P2P_DISABLE=1
    NCCL_SHM_DISABLE=1 NCCL_RAS_ENABLE=0 NCCL_CUMEM_HOST_ENABLE=0)
  check_two_processes shared --gpu 0 && check_failover "$expected" "$prompt" "$fields"
}

stage_processes() {
  need_two_gpus
  check_two_processes processes
}

# NCCL takes seconds to form a group, so with a time limit these two take a sample.

stage_nccl() {
  need_two_gpus
  if [[ -n $in_full ]]; then
    gtest gpu_ops_test '*Nccl*'
  else
    gtest gpu_ops_test '*Nccl*/gpu_exact_2'
  fi
}

stage_ranks() {
  need_two_gpus
  if [[ -n $in_full ]]; then
    gtest gpu_engine_test '*Ranks*'
  else
    gtest gpu_engine_test 'Recorded.Ranks/*:*Ranks*/Dense:*Ranks*/Representatives'
  fi
}
