#!/bin/sh
# One member of a replicated Redis, from the files beside this script. Run it in the folder for that member's data.
#
#   sh member.sh server HOST:PORT [LINE...]      a Redis server, as primary or replica, whichever the Sentinels say
#   sh member.sh sentinel HOST:PORT [LINE...]    a Sentinel
#   sh member.sh ready HOST:PORT                 exits 0 if that server is the primary, or has caught up with it
#   sh member.sh linger HOST:PORT                waits while that server shows a worker that is stopping
#
# HOST:PORT is the member's own, with the name in its certificate. Each LINE is added to its settings.
#
#   REDIS_SENTINELS     every Sentinel's HOST:PORT, with spaces between. There are as many servers as Sentinels.
#   REDIS_FIRST         the HOST:PORT of the server that is the primary until the first failover
#   REDIS_TLS_DIR       holds redis.crt, redis.key and ca.crt; the default is /etc/fleet/tls
#   REDIS_*_PASSWORD    as for acl.sh, with REDIS_REPLICA_PASSWORD and REDIS_SENTINEL_PASSWORD
set -eu
umask 077

case $#:${1-}:${2-} in
*:server:*:* | *:sentinel:*:* | 2:ready:*:* | 2:linger:*:*) ;;
*) echo "usage: member.sh server|sentinel|ready|linger HOST:PORT [LINE...]" >&2 && exit 2 ;;
esac
role=$1 self=$2 shipped=$(dirname "$0") tls=${REDIS_TLS_DIR:-/etc/fleet/tls}
shift 2
: "${REDIS_SENTINELS:?}" "${REDIS_FIRST:?}" "${REDIS_REPLICA_PASSWORD:?}" "${REDIS_SENTINEL_PASSWORD:?}"
majority=$(($(echo "$REDIS_SENTINELS" | wc -w) / 2 + 1))

user=sentinel password=$REDIS_SENTINEL_PASSWORD

# ask HOST:PORT COMMAND...
ask() {
    where=$1
    shift
    REDISCLI_AUTH=$password timeout 3 redis-cli --user $user -h "${where%:*}" -p "${where##*:}" \
        --tls --cacert "$tls/ca.crt" --cert "$tls/redis.crt" --key "$tls/redis.key" "$@"
}

# A line for each Sentinel that answers, the best informed first: its epoch, its count of replicas, and its primary.
opinions() {
    for sentinel in $REDIS_SENTINELS; do
        ask "$sentinel" sentinel master fleet | awk 'NR % 2 { key = $0; next } { is[key] = $0 }
            END { if ("ip" in is) print is["config-epoch"], is["num-slaves"], is["ip"] ":" is["port"] }'
    done | sort -k1,1nr -k2,2nr
}

quoted() {
    printf '"%s"' "$(printf %s "$1" | sed 's/["\\]/\\&/g')"
}

# The shipped file is read afresh at each start, so that new settings and passwords take effect.
settings() {
    cat "$shipped/$1"
    shift
    printf '%s\n' "tls-port ${self##*:}" "tls-cert-file $tls/redis.crt" "tls-key-file $tls/redis.key" \
        "tls-ca-cert-file $tls/ca.crt" "$@"
}

# One Sentinel is not enough to go by: the one beside this server may have been away for the same failover.
find_primary() {
    heard=$(opinions)
    if [ "$(echo "$heard" | grep -c .)" -lt $majority ]; then
        echo "waiting for $majority Sentinels to answer"
        return 1
    fi
    # shellcheck disable=SC2086
    set -- $heard
    primary=$3
    if [ "$primary" = "$self" ] && [ "$2" != 0 ] && [ ! -d appendonlydir ]; then
        echo "waiting for a failover: this primary has lost its data, and its replicas would copy that"
        return 1
    fi
}

# Only a leader records that a worker has gone, so without one there is nothing to wait for.
a_worker_is_stopping() {
    [ "$(ask "$self" exists fleet:leader)" = 1 ] &&
        ask "$self" hvals fleet:nodes | grep '"leaving":true' | grep -q '"state":"ready"'
}

case $role in
linger)
    # Several looks in a row, since the workers may only just have been signalled, or the leader may be changing.
    user=coordinator password=$REDIS_COORDINATOR_PASSWORD quiet=0
    while [ $quiet -lt 8 ]; do
        sleep 1
        if a_worker_is_stopping; then quiet=0; else quiet=$((quiet + 1)); fi
    done
    ;;
ready)
    ask "$self" info replication | grep -Eq '^(role:master|master_link_status:up)'
    ;;
server)
    sh "$shipped/acl.sh" users.acl
    until find_primary; do sleep 1; done
    [ "$primary" = "$self" ] || set -- "replicaof ${primary%:*} ${primary##*:}" "$@"
    # A primary takes writes only while it and its replicas are a majority, so two never do at once.
    settings redis.conf "masterauth $(quoted "$REDIS_REPLICA_PASSWORD")" "replica-announce-ip ${self%:*}" \
        "min-replicas-to-write $((majority - 1))" "$@" >redis.conf
    exec redis-server ./redis.conf
    ;;
sentinel)
    sh "$shipped/acl.sh" --sentinel users.acl
    # What it had learnt must outlast a restart: its identity, its votes, and who the primary is.
    learnt=$(grep -sE '^sentinel (monitor|myid|[a-z]+-epoch|known-[a-z]+) ' sentinel.conf || true)
    if [ -z "$learnt" ]; then
        primary=$(opinions | awk 'NR == 1 { print $3 }')
        primary=${primary:-$REDIS_FIRST}
        learnt="sentinel monitor fleet ${primary%:*} ${primary##*:} $majority"
    fi
    password=$(quoted "$REDIS_SENTINEL_PASSWORD")
    settings sentinel.conf "$learnt" "sentinel auth-pass fleet $password" "sentinel sentinel-pass $password" \
        "sentinel announce-ip ${self%:*}" "$@" >sentinel.conf.new
    mv sentinel.conf.new sentinel.conf
    exec redis-server ./sentinel.conf --sentinel
    ;;
esac
