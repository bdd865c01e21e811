apiVersion: v2
name: ptcd
description: Moves training jobs between GPUs
version: 0.1.0
appVersion: "0.1.0"
