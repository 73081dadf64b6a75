# Time by kernel in a served step, from timeline.cc's lines:  sort -n FILE | awk -f timeline.awk
#
# A step starts at its embedding. Only the steps from half-way to nine tenths count, since a load
# is steady there. With dependent launch a kernel starts early and waits, so each is charged only
# for the time by which it outlasts those that started before it. The times then add up to the step.
BEGIN { FS = "\t" }

{
  start[NR] = $1
  end[NR] = $2
  name[NR] = $3
  if ($3 ~ /EmbedKernel/) first_line[++steps] = NR
}

function shorten(text) {
  gsub(/^void |longleaf::|\(anonymous namespace\)::/, "", text)
  sub(/\([^()]*\)$/, "", text)
  return substr(text, 1, 70)
}

function print_row(text, nanoseconds, count) {
  printf "%6.1f%%%12.1f%10s  %s\n", 100 * nanoseconds / span, nanoseconds / 1000 / counted,
    count ? sprintf("%.1f", count / counted) : "", text | "sort -rn"
}

END {
  from = int(steps / 2) + 1
  counted = int(steps * 0.9) + 1 - from
  if (counted < 1) {
    printf "FAILED: the timeline has %d lines, and only %d steps\n", NR, steps
    exit 1
  }
  busy_until = start[first_line[from]]
  stop = start[first_line[from + counted]]
  idle = span = stop - busy_until
  for (line = first_line[from]; line < first_line[from + counted]; ++line) {
    kernel = shorten(name[line])
    begin = start[line] > busy_until ? start[line] : busy_until
    finish = end[line] < stop ? end[line] : stop
    own = finish > begin ? finish - begin : 0
    if (own > 0) busy_until = finish
    time[kernel] += own
    idle -= own
    ++calls[kernel]
  }

  printf "The mean of %d steps: %.1f us\n", counted, span / 1000 / counted
  printf "%7s%12s%10s\n", "Share", "us a step", "Launches"
  fflush()
  for (kernel in time) print_row(kernel, time[kernel], calls[kernel])
  print_row("idle", idle, 0)
  close("sort -rn")
}
