# shellcheck shell=bash disable=SC2034,SC2154
# An HTTP client for run.sh's servers, in bash alone: a GPU host may have neither curl nor Python.

# http PORT PATH [BODY]: prints the reply's body, and fails unless its status is 200.
http() (
  local method=GET body=${3:-} status
  if [[ -n $body ]]; then method=POST; fi
  exec 3<>"/dev/tcp/127.0.0.1/$1" || exit
  printf '%s %s HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s' $method "$2" ${#body} "$body" >&3
  read -r _ status _ <&3
  sed '1,/^\r$/d' <&3
  [[ $status == 200 ]]
)

# metric PORT NAME: a sample of longleaf_NAME, where NAME may end in `{.*LABEL.*}`.
metric() {
  http "$1" /metrics | sed -n "s/^longleaf_$2\({.*}\)\? //p" | awk '
    { printf "%.6f\n", $1 }
    END { exit NR != 1 }' || fail "there is not exactly one metric $2"
}

healthy() { http "$1" /health &>/dev/null; }
unhealthy() { ! healthy "$1" && http "$1" /live &>/dev/null; }

# random_ids COUNT [SEED]
random_ids() {
  awk -v count="$1" -v seed="${2:-1}" '
    BEGIN { srand(seed); while (count--) print int(256 * rand()) }' | paste -sd,
}

# Two likely tokens make an answer repeat itself, so that drafts are accepted.
repetitive='"seed": 1, "temperature": 1, "logit_bias": {"97": 30, "98": 30}'

# completion PORT IDS FIELDS: continues the comma-separated token ids, and prints the answer's ids
# and then its log-probabilities, a line each. These print so that every bit counts.
completion() {
  local reply name
  reply=$(http "$1" /v1/completions "{\"prompt\": [$2], \"ignore_eos\": true, \"logprobs\": 0,
    \"return_token_ids\": true, $3}") || fail "a request failed: $reply" || return
  for name in token_ids token_logprobs; do
    grep -o "\"$name\":\[[^]]*" <<<"$reply" | sed 's/.*\[//; s/^null,//' |
      grep -Ex '[-+.,e0-9]+' || fail "an answer's $name are not numbers" || return
  done
}

# together COUNT COMMAND...: runs `COMMAND INDEX` for each index at once. Outputs keep their order.
together() {
  local index pid pids=() status=0 folder
  folder=$(mktemp -d -p "$programs") || return
  for ((index = 0; index < $1; ++index)); do
    "${@:2}" $index >"$folder/$((1000 + index))" &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid" || status=1; done
  cat "$folder"/*
  return $status
}

# holds CONDITION: of awk's, since the metrics are not whole numbers.
holds() { awk "BEGIN { exit !($1) }"; }

# counts_more PORT NAME THAN
counts_more() { holds "$(metric "$1" "$2") > $3"; }
