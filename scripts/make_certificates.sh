#!/usr/bin/env bash
# Makes certificates for trying out mutual TLS; see docs/security.md. Run it again to add more.
#   DIR/nodes/NODE    for ptcd --tls-dir          DIR/users/NAME    for ptcctl --tls-dir
#   DIR/etcd/client   for ptcd --etcd-tls-dir     DIR/etcd/server   for etcd
set -euo pipefail
umask 077

usage() {
  echo "usage: $0 DIR [--node NODE[=HOST,...]]... [--user NAME]... [--etcd HOST,...]" >&2
  exit 2
}

new_certificate() { # FOLDER COMMON_NAME OPENSSL_FLAG...
  local folder=$1 name=$2 log
  shift 2
  mkdir -p "$folder"
  log=$(openssl req -config /dev/null -x509 -days 365 -newkey ec -pkeyopt ec_paramgen_curve:P-256 \
    -noenc -keyout "$folder/tls.key" -out "$folder/tls.crt" -subj "/CN=$name" "$@" 2>&1) ||
    { echo "$log" >&2 && exit 1; }
}

issue() { # AUTHORITY FOLDER COMMON_NAME USES [HOST,...]
  local authority=$dir/authorities/$1 folder=$dir/$2 hosts host names=() flags=()
  [[ -f $authority/tls.crt ]] || new_certificate "$authority" "test authority for $1" \
    -addext basicConstraints=critical,CA:TRUE -addext keyUsage=critical,keyCertSign
  IFS=, read -ra hosts <<<"${5:-}"
  for host in "${hosts[@]}"; do
    if [[ $host =~ ^[0-9.]+$|: ]]; then names+=("IP:$host"); else names+=("DNS:$host"); fi
  done
  ((${#names[@]} == 0)) || flags=(-addext "subjectAltName=$(IFS=, && echo "${names[*]}")")
  new_certificate "$folder" "$3" -CA "$authority/tls.crt" -CAkey "$authority/tls.key" \
    -addext basicConstraints=critical,CA:FALSE -addext "extendedKeyUsage=$4" "${flags[@]}"
  cp "$authority/tls.crt" "$folder/ca.crt"
  echo "$folder"
}

(($# >= 3 && $# % 2 == 1)) || usage
dir=$1
shift
while (($#)); do
  [[ $2 =~ ^[[:alnum:]_][[:alnum:]_.,:=-]*$ ]] || usage
  case $1 in
    --node) issue ptcd "nodes/${2%%=*}" "ptcd:${2%%=*}" serverAuth,clientAuth "${2#*=}" ;;
    --user) issue ptcd "users/$2" "$2" clientAuth ;;
    # An authority of its own, or every user's certificate would open the catalog.
    --etcd)
      issue etcd etcd/server etcd serverAuth,clientAuth "$2"
      issue etcd etcd/client ptcd clientAuth
      ;;
    *) usage ;;
  esac
  shift 2
done
