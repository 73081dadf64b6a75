{{- /* Values that the schema allows one by one, and that cannot work together. */ -}}
{{- with .Values.worker }}
{{- $ranksInPod := div .ranks .nodes }}
{{- if mod .ranks .nodes }}
{{- fail (printf "worker.ranks is %v, which does not divide among worker.nodes, %v" .ranks .nodes) }}
{{- end }}
{{- if and (eq .device "cuda") .gpus (ne (int64 .gpus) $ranksInPod) }}
{{- fail (printf "worker.gpus is %v, but each pod runs %d ranks (worker.ranks / worker.nodes) and each rank needs one GPU" .gpus $ranksInPod) }}
{{- end }}
{{- if and (eq .device "cpu") (int64 .gpus) }}
{{- fail "worker.gpus asks for GPUs that worker.device, cpu, would not use; set it to cuda" }}
{{- end }}
{{- $needed := include "longleaf.workerMebibytes" . | int64 }}
{{- if and .memory (lt (include "longleaf.mebibytes" .memory | int64) $needed) }}
{{- fail (printf "worker.memory is %s, but a pod needs %dMi: %d ranks with worker.hostKv %v and worker.baseMemory %s each, and worker.%s; raise it or leave it empty"
                 .memory $needed $ranksInPod .hostKv .baseMemory (eq .device "cpu" | ternary "deviceKv" "sharedMemory")) }}
{{- end }}
{{- if not (add .rollout.maxSurge .rollout.maxUnavailable) }}
{{- fail "worker.rollout has neither maxSurge nor maxUnavailable, so an upgrade could never start" }}
{{- end }}
{{- range $flag := list "rank" "leader" "gpu" }}
{{- if hasKey $.Values.worker.flags $flag }}
{{- fail (printf "worker.flags has %s, which the chart sets from worker.ranks and worker.nodes" $flag) }}
{{- end }}
{{- end }}
{{- end }}

{{- with .Values.autoscaling }}
{{- if gt (int64 .minGroups) (int64 .maxGroups) }}
{{- fail (printf "autoscaling.minGroups, %v, is above autoscaling.maxGroups, %v" .minGroups .maxGroups) }}
{{- end }}
{{- end }}

{{- range $name, $volume := .Values.volumes }}
{{- if and $volume.claim $volume.size }}
{{- fail (printf "volumes.%s has both a claim and a size; give one" $name) }}
{{- end }}
{{- end }}
{{- if and (hasPrefix "/models/" .Values.model.name) (not (include "longleaf.claim" (list . "models")))
           (not (and .Values.worker.extraVolumeMounts .Values.coordinator.extraVolumeMounts)) }}
{{- fail "model.name is a folder under /models, which is empty without volumes.models.claim, or extraVolumeMounts for both the workers and the coordinators" }}
{{- end }}

{{- $selecting := include "longleaf.leaders" . | fromYaml }}
{{- range $name, $labels := dict "commonLabels" .Values.commonLabels "worker.podLabels" .Values.worker.podLabels
                                 "coordinator.podLabels" .Values.coordinator.podLabels }}
{{- range $label, $_ := $labels }}
{{- if hasKey $selecting $label }}
{{- fail (printf "%s has %s, by which the chart selects its pods" $name $label) }}
{{- end }}
{{- end }}
{{- end }}
