#!/bin/sh
# Writes Redis's ACL file, with hashed passwords taken from the environment. docs/security.md describes each user.
#
#   sh acl.sh FILE               for redis-server
#   sh acl.sh --sentinel FILE    for redis-sentinel
#
# REDIS_SUBMITTER_PASSWORD, REDIS_WORKER_PASSWORD and REDIS_COORDINATOR_PASSWORD are required. Each other user exists
# only if its password is set. REDIS_<USER>_PASSWORD_OLD is accepted as well, during a rotation. REDIS_DB is the
# database in the fleet's URLs, which Celery puts in its channels' names; the default is 0.
set -euf

fail() {
    echo "acl.sh: $1" >&2
    exit 2
}

server=redis
if [ "${1-}" = --sentinel ]; then
    server=sentinel
    shift
fi
[ $# = 1 ] || fail "usage: acl.sh [--sentinel] FILE"
db=${REDIS_DB:-0}
case $db in *[!0-9]*) fail "REDIS_DB should be a number" ;; esac

# Each (...) is one set of commands with the keys or channels that they may touch.
connect="+@connection -@dangerous"
# Fleet's keys, except those that begin with "fleet::".
public="%R~fleet %R~fleet[^:]* %R~fleet:[^:]*"
# A script may name any key, since Redis checks every command that it runs against the rules below.
read="$connect +time +info +role +multi +exec +discard +unsubscribe +punsubscribe
    (+eval +evalsha +script|load +script|exists ~*)
    (+@read -@dangerous $public %R~_kombu.*) (+subscribe &fleet:wake:*)"
request="(+xadd ~fleet:events) (+sadd ~fleet:active)"
feeds="(+xadd ~fleet:log:* ~fleet:results:* ~fleet:profile:*)"
revoke="(+zadd +zremrangebyrank ~fleet:revoked)"
submit="$request $revoke $feeds (+set ~fleet:record:*) (+setnx ~fleet:identity) (+hsetnx ~fleet:runs) (+zadd ~fleet:jobs)"
# The queue `fleet`, its three lists for Celery's priorities, and what Celery declares before it sends.
enqueue="(+lpush ~fleet ~fleet??[369]) (+sadd ~_kombu.binding.fleet ~_kombu.binding_permanent.fleet)"
# Celery's Redis backend: reading results, and the keys that a chord's sender and its members write.
results="(+get +mget +del +expire ~celery-task-meta-*) (+subscribe &celery-task-meta-*)
    (+@string +@list +@set +@sortedset +del +exists +expire +ttl ~celery-taskset-meta-*) (+publish &celery-taskset-meta-*)"
drive="(+xadd ~fleet:board:*) (+hset ~fleet:cursors:*) (+hincrby ~fleet:unarchived) (+publish &fleet:wake:*)"
bindings="(+@set +@sortedset +del ~_kombu.*)"
replies="~*.reply.celery.pidbox*"
work="$bindings (+hincrby ~fleet:beats) (+set ~fleet:delivered:* ~fleet:usage:*) (+blpop ~fleet:bell:*)
    (+brpop +rpop +lpush +rpush ~fleet.node.*) (+unwatch +watch +@string +@hash +@sortedset +del ~unacked*)
    (+psubscribe &/$db.celery.pidbox) (+publish &/$db.celeryev/*) (+llen +lpush +pexpire $replies)
    (+llen +exists +del +pexpire ~*.celery.pidbox*)"
control="$bindings (+publish &/$db.celery.pidbox) (+@list +exists +del +pexpire $replies)
    (+unwatch +watch +@string +@hash +@sortedset +del ~unacked*)"
events="(+psubscribe &/$db.celeryev/*) (+llen +exists +del +pexpire ~celeryev.* ~celery ~celery??[369])"
tidy="(+del +unlink ~fleet:record:* ~fleet:cursors:* ~fleet:log:* ~fleet:results:* ~fleet:profile:*)
    (+zadd +zrem ~fleet:jobs ~fleet:retired) (+sadd ~fleet:pools) (+hdel ~fleet:runs ~fleet:unarchived ~fleet:unbound)
    (+hset ~fleet:outbox)"
audit="(+xadd ~fleet:audit)"
tunnels="(+hget +hset +xadd +xread +xlen +xtrim +expire +del ~fleet::tunnel:*)"
enter="$tunnels (+rpush +expire ~fleet:bell:*)"
users="(+hset +hsetnx +hdel ~fleet:users)"
scale="(+xadd ~fleet:events) (+sadd ~fleet:pools) (+set +pexpire ~fleet:autoscaler:* ~fleet:capacity:*)"
# Every key but Fleet's own, which begin with "fleet:" or "fleet.node.". A pattern cannot be negated as a whole.
others="~[^f]* ~f ~f[^l]* ~fl ~fl[^e]* ~fle ~fle[^e]* ~flee ~flee[^t]* ~fleet[^:.]* ~fleet.[^n]*"
# A Celery application that uses this Redis as its broker and its backend, with queues and workers of its own.
celery="(+@string +@hash +@list +@set +@sortedset +@transaction +del +exists +type +expire +pexpire +ttl +pttl +persist $others)
    (+publish &/$db.* &*celery-task*) (+subscribe +psubscribe &*) +unwatch"
lead="(+@string +@hash +@list +@set +@sortedset +@stream +del +unlink +expire +pexpire ~fleet* ~_kombu.*)
    (+publish &fleet:wake:*) (+psubscribe &/$db.celery.pidbox) (+lpush +llen ~*)
    (+@string +@list +@set +@sortedset +del +exists +expire +ttl +persist ~*celery-task*) (+publish +subscribe &*celery-task*)"
everything="+@all ~* &*"
discover="$connect +sentinel|masters +sentinel|get-master-addr-by-name +sentinel|replicas +sentinel|slaves"

# printf is built into the shell, so no password is ever in a command line.
hashed() {
    digest=$(printf %s "$1" | sha256sum) || fail "sha256sum is needed"
    printf '#%s' "${digest%% *}"
}

# user NAME required|optional RULES_IN_REDIS RULES_IN_SENTINEL
user() {
    variable=REDIS_$(echo "$1" | tr '[:lower:]' '[:upper:]')_PASSWORD
    eval "given=\${$variable+yes} password=\${$variable-} old=\${${variable}_OLD-}"
    if [ -z "$password" ]; then
        [ "$2$given$old" = optional ] || fail "$variable is empty or not set; make one with: openssl rand -hex 24"
        return
    fi
    hashes=$(hashed "$password")
    [ -z "$old" ] || hashes="$hashes $(hashed "$old")"
    if [ $server = redis ]; then rules=$3; else rules=$4; fi
    # shellcheck disable=SC2086  # Unquoted, to put the rules on one line.
    echo user "$1" on "$hashes" resetchannels $rules
}

acl=$(
    # Nobody can log in as the default user. It keeps its rights because Redis replays the AOF's transactions with them.
    echo "user default off resetpass $everything"
    user submitter required "$read $submit $enqueue $results $enter" "$discover"
    user worker required "$read $submit $drive $work $audit $tunnels" "$discover"
    user coordinator required "$read $lead" "$discover"
    # Only workers of 0.1.0 log in as this one, so it is needed until they have been upgraded.
    user driver optional "$read $submit $drive" "$discover"
    user app optional "$read $enqueue $celery" "$discover"
    user viewer optional "$read" "$discover"
    user flower optional "$read $control $events" "$discover"
    user operator optional "$read $submit $enqueue $results $tidy $control $users $audit $enter" "$discover"
    user server optional "$read $submit $tidy $users $audit $enter (+set +del ~fleet:session:*)" "$discover"
    user autoscaler optional "$read $scale" "$discover"
    user replica optional "+ping +psync +replconf" ""
    user sentinel optional "$connect +multi +exec +info +role +slaveof +replicaof +failover +config|rewrite
        +client|kill +script|kill +subscribe +publish &__sentinel__:hello" "$everything"
    user admin optional "$everything" "$everything"
)

umask 077
printf '%s\n' "$acl" >"$1.new"
mv "$1.new" "$1"
