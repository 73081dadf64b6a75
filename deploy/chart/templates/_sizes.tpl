{{/* A size in whole MiB, rounded up. */}}
{{- define "longleaf.mebibytes" -}}
{{- $size := toString . -}}
{{- $units := dict "" 0 "Ki" (divf 1 1024) "Mi" 1 "Gi" 1024 "Ti" 1048576 -}}
{{- mulf (regexFind "^[0-9.]+" $size) (get $units (regexFind "[KMGT]i$" $size)) | ceil | int64 -}}
{{- end }}

{{/* Takes the worker's values. Empty leaves it to the worker, which takes what its card has left. */}}
{{- define "longleaf.deviceKv" -}}
{{ .deviceKv | default (eq .device "cpu" | ternary "1Gi" "") }}
{{- end }}

{{/* The MiB that a worker pod needs. Pinned pools and /dev/shm count against its limit. */}}
{{- define "longleaf.workerMebibytes" -}}
{{- $rank := add (include "longleaf.mebibytes" .baseMemory) (include "longleaf.mebibytes" .hostKv) -}}
{{- $ranks := div .ranks .nodes -}}
{{- if eq .device "cpu" -}}
{{- mul $ranks (add $rank (include "longleaf.deviceKv" . | include "longleaf.mebibytes")) -}}
{{- else -}}
{{- add (mul $ranks $rank) (include "longleaf.mebibytes" .sharedMemory) -}}
{{- end -}}
{{- end }}
