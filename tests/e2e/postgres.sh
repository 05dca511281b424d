# shellcheck shell=bash disable=SC2154
# PostgreSQL in a pod. Its clients run outside, on the control plane's machine, where a power cut does not reach them.

scripts/install-packages.sh /usr/share/doc/postgresql:postgresql
postgres_bin=$(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -n 1)

make_postgres_image() {
  local root=$STATE/rootfs/postgres home=${postgres_bin%/bin} files
  files=("$postgres_bin"/{postgres,initdb} "$home"/lib/{plpgsql,amcheck,dict_snowball}.so)
  add_busybox "$root"
  cp -rL --parents "${files[@]}" "/usr/share/postgresql/${home##*/}" /usr/share/zoneinfo/UTC "$root"
  add_libraries "$root" "${files[@]}"
  echo 'postgres:x:999:999::/tmp:/bin/sh' >"$root/etc/passwd"
  cat >"$root/start" <<E
if [ ! -e /data/pg ]; then
  $postgres_bin/initdb -D /data/new --data-checksums --locale=C --wal-segsize=4 --auth=trust
  echo 'host all all all trust' >>/data/new/pg_hba.conf
  sync
  mv /data/new /data/pg
fi
chmod 700 /data/pg
exec $postgres_bin/postgres -D /data/pg -c listen_addresses='*' -c unix_socket_directories= -c jit=off \
  -c shared_buffers=16MB -c min_wal_size=16MB -c max_wal_size=32MB -c dynamic_shared_memory_type=sysv "\$@"
E
  image postgres "$root" '"Entrypoint":["sh","-e","/start"],"StopSignal":"SIGINT"'
  load postgres
}

# start_database CLAIM NODE: a pod of the claim's name.
start_database() {
  apply <<E
kind: Pod
apiVersion: v1
metadata: {name: $1}
spec:
  $(on_node "$2")
  securityContext: {runAsUser: 999, fsGroup: 999, fsGroupChangePolicy: OnRootMismatch}
  containers: [{name: main, image: localhost/postgres:dev, $mounting}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: $1}}]
E
}

# as_client DATABASE PROGRAM ARGUMENT...: it gives up on a server that has gone silent.
as_client() {
  local address
  address=$(field "pod/$1" '{.status.podIP}')
  on cp "$postgres_bin/$2" "${@:3}" "host=${address:?} user=postgres dbname=postgres connect_timeout=20 \
    keepalives_idle=5 keepalives_interval=2 tcp_user_timeout=20000"
}
query() { as_client "$1" psql -AtX -v ON_ERROR_STOP=1 -c "$2"; }
await_database() { until_prints 1 query "$1" 'select 1'; }

# set_up_bank DATABASE [PGBENCH_FLAG...]
set_up_bank() {
  as_client "$1" pgbench --initialize --quiet "${@:2}" 2>/dev/null
  query "$1" 'create extension amcheck; create table receipts(run int, client int, number int, primary key(run, client, number))' >/dev/null
}

# run_bank DATABASE SECONDS [PGBENCH_FLAG...]: pgbench's usual transaction, with a receipt. The log lists the commits that were acknowledged.
run_bank() {
  local run=0
  # Two may start at once.
  until mkdir "$STATE/bank.$run" 2>/dev/null; do
    [ -d "$STATE/bank.$run" ] || fail "cannot make a directory in $STATE"
    run=$((run + 1))
  done
  "$postgres_bin/pgbench" --show-script=tpcb-like 2>&1 |
    sed 's/^END;/\\set number :number + 1\ninsert into receipts values (:run, :client_id, :number);\nEND;/' >"$STATE/bank.$run/script"
  as_client "$1" pgbench --no-vacuum --client 4 --time "$2" --define number=0 --define "run=$run" \
    --file "$STATE/bank.$run/script" --log --log-prefix "$STATE/bank.$run/$1" "${@:3}"
}

# acknowledged DATABASE [BEFORE_UNIX_SECONDS]
acknowledged() {
  find "$STATE"/bank.* -name "$1.*" -exec awk -v before="${2:-1e18}" '$5 + $6 / 1e6 < before + 0 { split(FILENAME, part, "/bank[.]"); print part[2] + 0 "|" $1 "|" $2 }' {} + | sort
}

# check_bank DATABASE [RECEIPTS]: it is sound, and has all of those receipts, by default its own.
check_bank() {
  local expected=${2:-$(acknowledged "$1")} found
  [ -n "$expected" ] || fail "$1 has acknowledged no commit"
  found=$(query "$1" 'select * from receipts' | sort)
  same "the acknowledged commits that $1 has lost" "" "$(comm -23 - <(echo "$found") <<<"$expected")"
  same "the books of $1" t "$(query "$1" 'select sum(delta) = all (values ((select sum(abalance) from pgbench_accounts)),
    ((select sum(tbalance) from pgbench_tellers)), ((select sum(bbalance) from pgbench_branches))) from pgbench_history')"
  as_client "$1" pg_amcheck --heapallindexed --parent-check || fail "pg_amcheck finds damage in $1"
  echo "    $1: all of $(wc -l <<<"$expected") acknowledged commits are there, and pg_amcheck is clean"
}
