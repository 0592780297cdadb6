#!/usr/bin/env bash
# nvidia.sh FOLDER: unpacks NVIDIA's real libraries from Debian's non-free section into
# FOLDER/bookworm and FOLDER/trixie. Nothing is installed, and none of it has a kernel module.
set -euo pipefail
folder=$(realpath -m "${1:?usage: nvidia.sh FOLDER}")
[[ ! -x $folder/bookworm/usr/bin/nvidia-cuda-mps-control ]] || exit 0

apt=$folder.new
rm -rf "$apt" && mkdir -p "$apt/lists/partial" "$apt/roots"
# shellcheck disable=SC2016
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
for suite in bookworm trixie; do
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite non-free"
done >"$apt/sources.list"
options=(-qq -o "Dir::Etc::SourceList=$apt/sources.list" -o Dir::Etc::SourceParts=-
  -o "Dir::State::Lists=$apt/lists" -o "Dir::Cache=$apt" -o APT::Sandbox::User=root)
apt-get "${options[@]}" update
cd "$apt"
for package in {libnvidia-ml1,libcuda1,nvidia-smi,nvidia-cuda-mps}/bookworm libnvidia-ml1/trixie; do
  apt-get "${options[@]}" download "$package"
  dpkg-deb -x ./*.deb "roots/${package#*/}" && rm ./*.deb
done
rm -rf "$folder" && mv roots "$folder" && rm -rf "$apt"
