# Installs /src into /opt/hostler. Arguments: hostler's extras, and more flags for CMake.
set -eu
apt-get update
DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends build-essential ca-certificates python3-venv

# A native build would die with SIGILL on a CPU older than the builder's. AVX2 is in x86 servers from 2015 on.
portable="-DGGML_NATIVE=OFF"
if [ "$(uname -m)" = x86_64 ]; then
  portable="$portable -DGGML_AVX=ON -DGGML_AVX2=ON -DGGML_BMI2=ON -DGGML_FMA=ON -DGGML_F16C=ON"
fi
python3 -m venv /opt/hostler
export CMAKE_TOOLCHAIN_FILE=/src/plugins/hostler_llama_cpp/lean.cmake
CMAKE_ARGS="$portable ${2:-}" /opt/hostler/bin/pip install --no-cache-dir "/src${1:+[$1]}"
