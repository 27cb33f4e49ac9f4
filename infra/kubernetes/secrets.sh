#!/bin/sh
# Makes a new fleet's passwords, and a private CA with a certificate for its Redis, as files for `kubectl create secret`.
#
#   sh secrets.sh FOLDER [NAMESPACE]
#
# FOLDER must not exist. It gets a folder for each Secret (fleet, redis and redis-tls), and the CA's key.
set -eu
umask 077

case $# in 1 | 2) ;; *) echo "usage: secrets.sh FOLDER [NAMESPACE]" >&2 && exit 2 ;; esac
domain=redis.${2:-fleet}.svc
mkdir "$1"
cd "$1"
mkdir fleet redis redis-tls

# printf is built into the shell, so no password is ever in a command line.
sentinels=redis-0.$domain:26379,redis-1.$domain:26379,redis-2.$domain:26379
for user in submitter app worker coordinator flower operator server replica sentinel admin; do
    password=$(openssl rand -hex 24)
    printf %s "$password" >"redis/REDIS_$(echo $user | tr '[:lower:]' '[:upper:]')_PASSWORD"
    case $user in replica | sentinel | admin) continue ;; esac
    printf %s "rediss+sentinel://$user:$password@$sentinels/fleet/0?ssl_ca_certs=/etc/fleet/tls/ca.crt" >"fleet/$user-url"
done
printf %s "$(openssl rand -hex 24)" >fleet/ui-token
printf fleet:%s "$(openssl rand -hex 24)" >fleet/flower-auth

certify() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc "$@"
}
certify -days 3650 -subj "/CN=Fleet CA" -addext keyUsage=critical,keyCertSign -keyout ca.key -out redis-tls/ca.crt
certify -days 825 -subj /CN=redis -addext basicConstraints=CA:FALSE -addext "subjectAltName=DNS:*.$domain" \
    -CA redis-tls/ca.crt -CAkey ca.key -keyout redis-tls/redis.key -out redis-tls/redis.crt
