# shellcheck shell=bash
# A real S3 server on one of the lab's machines.

# start_s3 MACHINE ADDRESS DIR: serves `bucket` on port 9000. DIR holds it, and the files credentials and passphrase.
start_s3() {
  need minio "conda-forge has it in minio-server."
  mkdir -p "$3/data/bucket"
  printf '[default]\naws_access_key_id = the-key-id\naws_secret_access_key = the-secret-key\n' >"$3/credentials"
  [ -e "$3/passphrase" ] || openssl rand -base64 32 >"$3/passphrase"
  daemon "$1" minio env MINIO_ROOT_USER=the-key-id MINIO_ROOT_PASSWORD=the-secret-key MINIO_BROWSER=off MINIO_UPDATE=off \
    MINIO_CI_CD=on minio server --quiet --address "$2:9000" "$3/data"
  await 60 on "$1" busybox wget -q -O /dev/null "http://$2:9000/minio/health/cluster"
}
