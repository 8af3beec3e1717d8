apiVersion: v2
name: hostler
description: A model server that finds an engine for your model, keeps it alive, and says why when it cannot
type: application
version: 0.1.0
appVersion: "0.1.0"
