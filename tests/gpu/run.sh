#!/usr/bin/env bash
# The GPU bundle's one script. It runs from the bundle's folder, wherever that has been put.
set -uo pipefail

usage() {
  cat <<'END'
usage: run.sh [--results DIR] [--acceptance | STAGE...]

Checks and times Longleaf on this host's GPUs, in under 8 minutes and with no network. Stages that
are named run alone, in full and with no time limit. Logs go to DIR [./longleaf-results].
The programs are unpacked under $TMPDIR, which must allow them to run.

  ops        Every op against float64
  models     Tiny models of every family against transformers
  matrix     Batches, step sizes, tiers and drafts change no bit
  features   Served with retrieval, an index, experts and int8: accuracy, tiers and trees
  sanitizer  compute-sanitizer's memcheck and racecheck
  kernels    Each kernel against the card's measured limits
  pytorch    Attention beside PyTorch's; needs the results of `kernels`. $PYTHON [python3] runs it
  llama      Llama 3.1 8B's shape, with and without --exact
  nccl       Collectives, aborts and deadlines
  ranks      Several ranks against one, as threads
  processes  Two ranks against one, as processes

--acceptance runs two other stages, in at most an hour. They need 8 GPUs of 40 GB or more, and
256 GiB of host memory.

  long       Llama 3.1 70B's shape reads 500,000 tokens, and decodes 1 and 8 streams from them
  failover   One of its ranks is killed; the group forms again and gives the same answer

Exit status: 0 if all that could run passed, 1 if not, 77 if there is no GPU to use.
END
}

here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
python=${PYTHON:-python3}
toolkit=${CUDA_HOME:-/usr/local/cuda}
skipped=77

# Stages on one line run together, and must end that many seconds after the start.
schedule=(
  "100 ops models matrix features sanitizer"
  "150 kernels"
  "185 pytorch"
  "300 llama"
  "355 nccl"
  "435 ranks"
  "470 processes"
)
acceptance_schedule=("2100 long" "3600 failover")

if [[ -e $here/EMULATED ]]; then
  export LONGLEAF_EMULATOR_MEMORY_MIB=16384
  slowness=10
  size_flags=(--miniature)
  llama_flags=(--max-context 256 --step-tokens 64 --device-kv 8MiB)
  streams=2 answer_tokens=4 long_prompt=80
  process_device=cpu # The emulated NCCL joins only threads.
else
  slowness=1
  size_flags=()
  llama_flags=(--max-context 8192)
  streams=64 answer_tokens=256 long_prompt=4096
  process_device=cuda
fi

# shellcheck source=tests/gpu/client.sh
source "$here/client.sh" || exit 1
# shellcheck source=tests/gpu/acceptance.sh
source "$here/acceptance.sh" || exit 1

# ---- Running the bundle's programs ----

wheels() { "$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))' 2>/dev/null; }

# Sets `environment` and `loader`. The host's C and C++ runtimes are preferred, since its driver and
# its NCCL may need them to be that new. Ours serve where they are too old for the bundle.
find_libraries() {
  local path=$programs/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} folder
  # cuBLASLt and NCCL may come with the toolkit or with PyTorch, unknown to the system's loader.
  for folder in "$toolkit/lib64" "$(wheels)"/nvidia/{cu[0-9]*,nccl}/lib; do
    if [[ -d $folder ]]; then path+=:$folder; fi
  done
  environment=(env "LD_LIBRARY_PATH=$path")
  loader=()
  program longleaf --version &>/dev/null ||
    loader=("$programs/runtime/ld-linux-x86-64.so.2" --library-path "$programs/runtime:$path")
}

program() { "${environment[@]}" "${loader[@]}" "$programs/bin/$1" "${@:2}"; }

skip() {
  echo "DID NOT RUN: $*"
  exit $skipped
}

fail() {
  echo "FAILED: $*" >&2
  return 1
}

# gtest PROGRAM FILTER [TOOL...]: a filter that matches nothing fails.
gtest() {
  local command=("${loader[@]}" "$programs/bin/$1" "--gtest_filter=$2")
  if ! "${environment[@]}" "${command[@]}" --gtest_list_tests | grep '^  ' >/dev/null; then
    echo "no test of $1 matches $2"
    return 1
  fi
  "${environment[@]}" LONGLEAF_RECORDED="$here/checkpoints" "${@:3}" "${command[@]}"
}

declare -A log_of # By process id, for the servers that should be running.

# start NAME ARGS...: starts `longleaf ARGS`, and sets `address` and `http_port` once it listens.
start() {
  log=$results/$1.server.log
  : >"$log"
  "${environment[@]}" "${loader[@]}" "$programs/bin/longleaf" "${@:2}" \
    --host 127.0.0.1 --grpc-port 0 --http-port 0 --log-format json &>"$log" &
  server=$!
  log_of[$server]=$log
  await listening || return
  address=127.0.0.1:$(grep -m1 -o '"grpc_port": *[0-9]*' "$log" | tr -dc 0-9)
  http_port=$(grep -m1 -o '"http_port": *[0-9]*' "$log" | tr -dc 0-9)
}

# await MESSAGE: until the server started last has logged it.
await() {
  until grep -q "\"msg\": *\"$1\"" "$log"; do
    if ! kill -0 "$server" 2>/dev/null; then
      cat "$log"
      return 1
    fi
    sleep 0.1
  done
}

stop_children() {
  local pid
  for pid in $(jobs -p); do kill "$pid" 2>/dev/null; done
  wait
  log_of=()
}

need_two_gpus() { ((gpus >= 2)) || skip "it needs two GPUs, and this host has one"; }

# ---- Stages ----

stage_ops() { gtest gpu_ops_test '-*Nccl*'; }
stage_models() { gtest gpu_engine_test 'Recorded.EveryFamily*'; }
stage_matrix() { gtest gpu_engine_test 'Equivalence.*-*Ranks*'; }

# median_error A B: between two comma-separated lists, over the second half of A.
median_error() {
  awk -v a="$1" -v b="$2" 'BEGIN {
    count = split(a, x, ","); split(b, y, ",")
    for (i = int(count / 2); i <= count; ++i) printf "%.6f\n", sqrt((x[i] - y[i]) ^ 2)
  }' | sort -n | awk '{ error[NR] = $1 } END { print error[int(NR / 2) + 1] }'
}

# check_feature FILE: see record_feature in bundle.py. A plain server must be near transformers, and
# one with draft trees and a small device tier must give the plain one's bits.
check_feature() {
  local name=${1##*/} family flags small tokens recorded limit plain error
  { read -r family && read -ra flags && read -r tokens recorded limit small; } <"$1" ||
    return
  local serve=(serve --model "$here/checkpoints/$family" --device cuda --exact --step-tokens 32
    --max-running 4 --host-kv 4MiB "${flags[@]}")
  # Two likely tokens make the answer repeat itself, so that drafts are accepted.
  local fields='"seed": 1, "max_tokens": 48, "logit_bias": {"97": 30, "98": 30}'

  start "$name" "${serve[@]}" --device-kv 4MiB --draft none --no-prefix-cache && await ready &&
    plain=$(completion "$http_port" "$tokens" "$fields, \"echo\": true") || return
  error=$(median_error "$recorded" "${plain#*$'\n'}")
  echo "$name: a median error of $error"
  holds "$error < $limit" || fail "$name is not within $limit of transformers" || return

  start "$name-busy" "${serve[@]}" --draft suffix --draft-nodes 8 --device-kv "${small:-4MiB}" &&
    await ready || return
  [[ $(completion "$http_port" "$tokens" "$fields, \"echo\": true") == "$plain" ]] ||
    fail "$name changes with drafts or tiers" || return
  counts_more "$http_port" spec_decode_num_accepted_tokens_total 0 ||
    fail "$name accepted no draft" || return
  [[ -z $small ]] || counts_more "$http_port" kv_fetch_misses_total 0 ||
    fail "$name fetched nothing from the host"
}

stage_features() {
  local file status=0
  for file in "$here"/features/*; do
    check_feature "$file" || status=1
    stop_children
  done
  return $status
}

stage_sanitizer() {
  local tool status=0
  tool=$(PATH=$PATH:$toolkit/bin command -v compute-sanitizer) ||
    skip "compute-sanitizer is not on PATH; it comes with the CUDA toolkit"
  local few='*.GatedMatchesFloat64/gpu_exact:*RowOps*/gpu_exact:*.EditsChange*/gpu_exact'
  few+=':*.AStepFetchesABlockOnce/gpu_exact:*.AcceptedNodes*/gpu_exact'
  local more="$few:*.MatchesFloat64/gpu_exact:*.FiltersAndDraws*/gpu_exact"
  more+=':*.MatchesTheDefinition/gpu_exact:*.TreesAndChains*/gpu_exact:*ExpertsTest.Products*/gpu_exact:*ExpertsTest.Routes*/gpu_exact'
  more+=':*.Int8Matches*/gpu_exact'
  if [[ -n $in_full ]]; then more='-*Nccl*'; fi
  gtest gpu_ops_test "$few" "$tool" --tool racecheck --error-exitcode 1 >"$results/racecheck.log" &
  gtest gpu_ops_test "$more" "$tool" --tool memcheck --error-exitcode 1 || status=1
  wait $! || status=1
  cat "$results/racecheck.log"
  return $status
}

stage_kernels() { program gpu_kernel_bench "${size_flags[@]}" --cases "$results/attention.txt"; }

stage_pytorch() {
  command -v "$python" >/dev/null || skip "there is no $python"
  [[ -s $results/attention.txt ]] || skip "the stage 'kernels' has left no results"
  "$python" "$here/torch_attention.py" "${size_flags[@]}" "$results/attention.txt"
}

# load FIGURE STREAMS PROMPT_TOKENS ANSWER_TOKENS: prints a figure of `longleaf bench`, from the
# second of two runs.
load() {
  local table
  for _ in warm timed; do
    table=$(program longleaf bench --server "$address" --requests "$2" --concurrency "$2" \
      --prompt-tokens "$3" --output-tokens "$4") || return
    echo "$table" >>"$results/llama.bench.log"
    grep -Eq '^failed +0$' <<<"$table" || return
  done
  sed -n "s/^$1  *\([0-9.]*\).*/\1/p" <<<"$table" | grep .
}

stage_llama() {
  local mode step together first figures=()
  for mode in "" --exact; do
    start "llama$mode" serve --model "$here/llama" --random-weights --device cuda ${mode:+"$mode"} \
      --draft none --host-kv 0 "${llama_flags[@]}" && await ready &&
      step=$(load 'per output token' 1 128 "$answer_tokens") &&
      together=$(load 'output tokens per second' "$streams" 128 "$answer_tokens") &&
      first=$(load 'first token' 1 "$long_prompt" 1) || return
    stop_children
    figures+=("$step" "$together" "$first")
  done
  awk -v streams="$streams" -v prompt="$long_prompt" '
    function row(name, plain, exact, target) {
      printf "%-20s%10.1f%10.1f%11.1f%%  %s--exact under 10%% extra\n", name, plain, exact,
        100 * (plain / exact - 1), target
    }
    {
      print "Tokens a second        default   --exact  extra time  Targets on an H100"
      row("one stream", 1000 / $1, 1000 / $4, "170 or more; ")
      row(streams " streams", $2, $5, "")
      row("a prompt of " prompt, 1000 * prompt / $3, 1000 * prompt / $6, "")
    }' <<<"${figures[*]}"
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

stage_processes() {
  need_two_gpus
  local model=$here/checkpoints/qwen3 one two
  local compute=(--model "$model" --device "$process_device" --exact --device-kv 16MiB --host-kv 0)
  local ask=(run --raw --prompt "the tail that ate the tail that ate the" --seed 1 --temperature 1
    --max-tokens 200 --ignore-eos)
  one=$(program longleaf "${ask[@]}" "${compute[@]}" --draft none </dev/null | od -An -tx1) &&
    start rank-0 worker "${compute[@]}" --tp 2 --rank 0 || return
  local leader=$address
  start rank-1 worker "${compute[@]}" --tp 2 --rank 1 --leader "$leader" && await ready &&
    start coordinator coordinator --model "$model" --workers "$leader" && await ready &&
    two=$(program longleaf "${ask[@]}" --server "$address" </dev/null | od -An -tx1) || return
  printf 'One rank:\n%s\nTwo ranks:\n%s\n' "$one" "$two"
  [[ ${#one} -gt 100 && $one == "$two" ]]
}

# ---- The whole run ----

# run_together SECONDS STAGE...: 0 is no limit. `timeout` ends all that a stage has started.
run_together() {
  local stage
  local -A pid_of
  echo "== At $SECONDS s: ${*:2}"
  for stage in "${@:2}"; do
    timeout -k 2 "$1" bash "$here/run.sh" --results "$results" --inside "$stage" "$gpus" \
      "$in_full" "$programs" &>"$results/$stage.log" </dev/null &
    pid_of[$stage]=$!
  done
  for stage in "${@:2}"; do
    wait "${pid_of[$stage]}"
    judge "$stage" $?
  done
}

# judge STAGE STATUS
judge() {
  local log=$results/$1.log verdict omitted
  omitted=$(grep -o 'DID NOT RUN.*' "$log" | sort -u | paste -sd ';')
  case $2 in
    0) verdict="passed${omitted:+ in part. $omitted}" ;;
    "$skipped") verdict=$omitted ;;
    124 | 137) verdict="OUT OF TIME; run it alone: run.sh $1" failed=1 ;;
    *) verdict="FAILED; see $log" failed=1 ;;
  esac
  if [[ $1 =~ kernels|pytorch|llama|long|failover ]]; then
    cat "$log"
  elif (($2 != 0)); then
    tail -n 20 "$log"
  fi
  printf '%-10s %s\n' "$1" "$verdict" >>"$results/summary.txt"
}

main() {
  local stage line words limit failed=0
  if [[ $* == --acceptance ]]; then
    schedule=("${acceptance_schedule[@]}")
    shift
  fi
  for stage; do
    if ! declare -F "stage_$stage" >/dev/null; then
      usage >&2
      exit 2
    fi
  done
  cat "$here/VERSION"
  if [[ -e $here/EMULATED ]]; then echo "A REHEARSAL on the emulator: no GPU, and no real times."; fi
  programs=$(mktemp -d) || exit 1
  trap 'stop_children; rm -rf "$programs"' EXIT
  tar -xzf "$here/programs.tar.gz" --no-same-owner -C "$programs" || exit 1
  find_libraries
  if ! gpus=$(program gpu_kernel_bench --count-gpus); then
    [[ $gpus == "DID NOT RUN"* ]] || exit 1
    echo "Nothing was checked or timed. $gpus"
    exit $skipped
  fi
  mkdir -p "$results" && : >"$results/summary.txt" || exit 1
  echo "GPUs: $gpus. Logs: $results"

  in_full=${1:+yes}
  if [[ -n $in_full ]]; then
    for stage; do run_together 0 "$stage"; done
  else
    for line in "${schedule[@]}"; do
      read -ra words <<<"$line"
      limit=$((words[0] * slowness - SECONDS))
      run_together $((limit > 0 ? limit : 1)) "${words[@]:1}"
    done
  fi
  echo "== Summary, after $SECONDS s"
  cat "$results/summary.txt"
  exit $failed
}

results=$PWD/longleaf-results
if [[ ${1:-} == --results && $# -ge 2 ]]; then
  results=$(realpath -m "$2")
  shift 2
fi
case ${1:-} in
  -h | --help) usage ;;
  --inside) # One stage, in a process of its own.
    gpus=$3 in_full=$4 programs=$5
    trap stop_children EXIT
    find_libraries
    "stage_$2"
    ;;
  *) main "$@" ;;
esac
