#!/usr/bin/env bash
# image.sh ARCHIVE: builds the project's Dockerfile as localhost/fastdp:dev, into a docker archive.
# No image registry is needed: the base is a minimal Debian, made with debootstrap and cached.
set -euo pipefail
archive=$(realpath -m "${1:?usage: image.sh ARCHIVE}")
cd "$(dirname "$0")/../../.."
cache=${LAB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/fastdp-lab}
mkdir -p "$cache" "$(dirname "$archive")"

if ! command -v buildah >/dev/null || ! command -v debootstrap >/dev/null; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends buildah debootstrap
fi
buildah() { command buildah --root "$cache/images" --runroot "$cache/images-run" "$@"; }

base=localhost/debian:bookworm-minbase
if ! buildah inspect --type image $base &>/dev/null; then
  echo "image: making the base" >&2
  rm -rf "$cache/base"
  # shellcheck disable=SC2016
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
  debootstrap --variant=minbase bookworm "$cache/base" ${mirror:+"$mirror"} >/dev/null
  rm -rf "$cache"/base/var/{cache/apt/archives/*.deb,lib/apt/lists/*} "$cache"/base/usr/share/{doc,locale}
  container=$(buildah from scratch)
  buildah add -q "$container" "$cache/base" / >/dev/null
  buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
  buildah commit -q --rm "$container" $base >/dev/null
  rm -rf "$cache/base"
fi

# pip trusts what this machine trusts, in case packages come through a proxy. The image keeps neither.
pip_config=$(mktemp -d)
trap 'rm -rf "$pip_config"' EXIT
cp /etc/ssl/certs/ca-certificates.crt "$pip_config/ca.crt"
printf '[global]\ncert = /etc/xdg/pip/ca.crt\n' >"$pip_config/pip.conf"

log=${archive%.tar}.log
buildah bud --pull-never --layers --isolation chroot --build-arg BASE=$base \
  --volume "$pip_config:/etc/xdg/pip:ro" --tag localhost/fastdp:dev . &>"$log" || { tail -n 40 "$log"; exit 1; }
rm -f "$archive"
buildah push -q localhost/fastdp:dev "docker-archive:$archive:localhost/fastdp:dev"
buildah rmi --prune >/dev/null
