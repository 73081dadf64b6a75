#!/bin/bash
# Runs one node's share of a group: a process for each of its RANKS_PER_POD ranks. They stay in one
# container because NVLink cannot join GPUs that do not see each other. Only the first has the pod's
# ports, and it is ready only while the whole group is.
if ((RANKS_PER_POD < LONGLEAF_TP)); then
  leader=$LWS_LEADER_ADDRESS
  first=$((${LWS_WORKER_INDEX:?is set by LeaderWorkerSet 0.6 or later} * RANKS_PER_POD))
else
  leader=$LONGLEAF_ADVERTISE
  first=0
fi
[[ $leader != *:* ]] || leader=[$leader]
export LONGLEAF_LEADER=$leader:$LONGLEAF_GRPC_PORT
ranks=()
trap 'stopping=1' TERM

for ((index = 0; index < RANKS_PER_POD; ++index)); do
  ports=()
  ((index == 0)) || ports=(--grpc-port 0 --http-port 0)
  longleaf worker --rank $((first + index)) --gpu $index "${ports[@]}" &
  ranks+=($!)
done

# On SIGTERM, or once one rank has ended, all are drained; the kubelet restarts them together.
[[ -n ${stopping:-} ]] || wait -n
trap '' TERM
kill -TERM "${ranks[@]}" 2>/dev/null
status=0
for rank in "${ranks[@]}"; do wait "$rank" || status=$?; done
exit $status
