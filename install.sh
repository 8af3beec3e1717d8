#!/bin/sh
# Installs hostler into .venv, without compiling the part of llama.cpp that it never loads.
# Any arguments go to pip.
set -eu
cd "$(dirname "$0")"
python3 -m venv .venv
CMAKE_TOOLCHAIN_FILE="$PWD/plugins/hostler_llama_cpp/lean.cmake" .venv/bin/pip install . "$@"
