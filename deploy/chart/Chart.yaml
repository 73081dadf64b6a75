apiVersion: v2
name: longleaf
description: A coordinator and groups of workers that serve one language model
type: application
version: 0.1.0
appVersion: 0.1.0
# For the sleep action of a preStop hook.
kubeVersion: ">=1.30.0-0"
