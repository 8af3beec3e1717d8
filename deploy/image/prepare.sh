# What the final image needs beside /opt/hostler.
set -eu
apt-get update
DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates libgomp1 python3-venv tini
rm -rf /var/lib/apt/lists/*
groupadd --gid 10001 hostler
useradd --uid 10001 --gid 10001 --home-dir /cache hostler
install -d -o hostler -g hostler /models /cache
