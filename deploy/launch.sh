#!/usr/bin/env bash
# Runs parts of a cluster on this host, in the foreground. Every other form of deployment calls it.
set -euo pipefail

usage() {
  cat <<'END'
Usage: launch.sh ROLE...

  scheduler     Dask's scheduler, with gpuboost's plugin
  gpu-workers   one dask-cuda worker for each visible GPU
  cpu-workers   plain workers, which see no GPU

When one role ends, the others are stopped. The settings are variables; cluster.env explains them.
END
}

fail() {
  printf 'launch.sh: %s\n' "$*" >&2
  exit 2
}

require_number() { # NAME VALUE MIN MAX
  if ! [[ $2 =~ ^(0|[1-9][0-9]{0,8})$ ]] || (($2 < $3 || $2 > $4)); then
    fail "$1 must be an integer from $3 to $4; got '$2'."
  fi
}

is_loopback() {
  [[ $1 == localhost || $1 =~ ^127(\.[0-9]{1,3}){3}$ ]]
}

read_address() {
  local given=${GPUBOOST_SCHEDULER:-127.0.0.1}
  [[ $given =~ ^([A-Za-z0-9][A-Za-z0-9._-]*)(:([0-9]+))?$ ]] ||
    fail "GPUBOOST_SCHEDULER must be HOST or HOST:PORT, with a name or an IPv4 address; got '$given'."
  host=${BASH_REMATCH[1]} port=${BASH_REMATCH[3]:-8786}
  require_number "The port in GPUBOOST_SCHEDULER" "$port" 1 65535
}

choose_protocol() {
  if [[ -n ${GPUBOOST_TLS:-} ]]; then
    protocol=tls
    use_certificates "$GPUBOOST_TLS"
  elif is_loopback "$host"; then
    protocol=tcp
  else
    fail "Anyone who reached $host could run code there." \
      "Set GPUBOOST_TLS to a copy of the folder 'hosts' that certificates.sh makes."
  fi
}

use_certificates() {
  local file role
  for file in "$1"/{ca,cert,key}.pem; do
    [[ -f $file && -r $file ]] || fail "Cannot read $file. GPUBOOST_TLS must name a copy of the" \
      "folder 'hosts' that certificates.sh makes, owned by the user that runs the cluster."
  done
  export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True DASK_DISTRIBUTED__COMM__TLS__CA_FILE=$1/ca.pem
  for role in SCHEDULER WORKER CLIENT; do
    export "DASK_DISTRIBUTED__COMM__TLS__${role}__CERT=$1/cert.pem"
    export "DASK_DISTRIBUTED__COMM__TLS__${role}__KEY=$1/key.pem"
  done
}

# Each plan_* function sets `command`.

plan_scheduler() {
  local listen=0.0.0.0 # The name may belong to a load balancer, or resolve to loopback on this host alone.
  if is_loopback "$host"; then listen=$host; fi
  # Not `dask scheduler`, which loads every installed subcommand, and so dask-cuda.
  # It may see the GPUs: it opens one only for a graph that holds GPU data, as dask-cudf's do.
  command=(python3 -P -m distributed.cli.dask_scheduler
    --protocol "$protocol" --host "$listen" --port "$port" --preload scheduler_plugins
    --dashboard-address "${GPUBOOST_DASHBOARD:-127.0.0.1:8787}")
  add_words "${GPUBOOST_SCHEDULER_OPTIONS:-}"
}

plan_gpu_workers() {
  local gpus resources=GPU=1 label labels
  command -v dask-cuda-worker >/dev/null ||
    fail "dask-cuda-worker is not on the PATH. Install gpuboost with its extra cuda12 or cuda13."
  gpus=$(count_gpus)
  ((gpus > 0)) || fail "No GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
  ((cpu_percent < 100)) || fail "GPUBOOST_CPU_PERCENT=100 leaves the GPU workers no memory. Lower it."
  read -ra labels <<<"${GPUBOOST_LABELS:-}"
  for label in "${labels[@]}"; do
    [[ $label =~ ^[A-Za-z0-9._-]+$ && $label != GPU ]] ||
      fail "GPUBOOST_LABELS must be words such as 'h100 nvlink', other than GPU; got '$label'."
    resources+=" $label=1"
  done
  # NCCL would pick an interface by itself, perhaps a public one. NVML numbers GPUs in the bus's order.
  command=(env "NCCL_SOCKET_IFNAME=${NCCL_SOCKET_IFNAME:-=${GPUBOOST_INTERFACE:-lo}}"
    "CUDA_DEVICE_ORDER=${CUDA_DEVICE_ORDER:-PCI_BUS_ID}" dask-cuda-worker --resources "$resources")
  add_worker_options gpu $((100 - cpu_percent)) "$gpus"
  add_words "${GPUBOOST_GPU_OPTIONS:-}"
}

plan_cpu_workers() {
  local count=${GPUBOOST_CPU_WORKERS:-2} cores threads
  require_number GPUBOOST_CPU_WORKERS "$count" 1 1000
  ((cpu_percent > 0)) || fail "GPUBOOST_CPU_PERCENT=0 leaves the CPU workers no memory. Raise it."
  cores=$(env -u OMP_NUM_THREADS nproc)
  threads=$((cores * cpu_percent / 100 / count))
  # Hiding the GPUs keeps their tasks off one that somebody has reserved.
  command=(env CUDA_VISIBLE_DEVICES= python3 -P -m distributed.cli.dask_worker
    --nworkers "$count" --nthreads $((threads > 0 ? threads : 1)))
  add_worker_options cpu "$cpu_percent" "$count"
  add_words "${GPUBOOST_CPU_OPTIONS:-}"
}

add_worker_options() { # KIND PERCENT-OF-MEMORY COUNT
  # Left alone, each kind of worker would plan with all of the host's memory.
  command+=("$protocol://$host:$port" --name "$HOSTNAME-$1" --memory-limit "$(($2 * 10000 / $3))e-6")
  # Even without a dashboard a worker serves HTTP, by default on every interface.
  command+=(--no-dashboard --dashboard-address 127.0.0.1:0)
  if [[ -n ${GPUBOOST_INTERFACE:-} ]]; then
    [[ $protocol == tls ]] || fail "GPUBOOST_INTERFACE opens the workers to a network. Set GPUBOOST_TLS too."
    command+=(--interface "$GPUBOOST_INTERFACE")
  elif is_loopback "$host"; then
    command+=(--host 127.0.0.1)
  else
    fail "Set GPUBOOST_INTERFACE to the interface of a private network that joins the hosts, such as eth0." \
      "NCCL's traffic on it is neither encrypted nor authenticated."
  fi
}

add_words() {
  local words
  read -ra words <<<"$1"
  command+=("${words[@]}")
}

count_gpus() {
  local visible
  if [[ -v CUDA_VISIBLE_DEVICES ]]; then
    IFS=, read -ra visible <<<"$CUDA_VISIBLE_DEVICES"
    echo "${#visible[@]}"
  else
    python3 -P -c 'import pynvml; pynvml.nvmlInit(); print(pynvml.nvmlDeviceGetCount())' 2>/dev/null || echo 0
  fi
}

plan() {
  case $1 in
    scheduler | gpu-workers | cpu-workers) "plan_${1/-/_}" ;;
    *) fail "There is no role '$1'. There are scheduler, gpu-workers and cpu-workers." ;;
  esac
}

read_config() { # Sets `has_state_path`.
  # Dask reads its files as it is imported, and would end every role with a traceback.
  local complaint status=0
  complaint=$(python3 -P -c '
import sys
try:
    import dask
except ValueError as error:
    sys.exit(str(error))
sys.exit(0 if dask.config.get("gpuboost.state-path", None) else 3)' 2>&1) || status=$?
  case $status in
    0) has_state_path=true ;;
    3) has_state_path=false ;;
    *) fail "$complaint" ;;
  esac
}

choose_state_path() {
  # Without one, submitted jobs would end with the scheduler. A variable would override Dask's files.
  if [[ $has_state_path == false ]]; then
    local folder=${XDG_STATE_HOME:-$HOME/.local/state}/gpuboost/${GPUBOOST_NAME:-$HOSTNAME-$port}
    export DASK_GPUBOOST__STATE_PATH=$folder/state.sqlite
  fi
}

stop_roles() {
  local id
  trap '' INT TERM HUP
  for id in "${started[@]}"; do
    kill "$id" 2>/dev/null || true
    wait "$id" 2>/dev/null || true
  done
}

run_together() {
  local role
  started=() # In the order of stopping: the scheduler last, so that the workers can take their leave.
  trap stop_roles EXIT
  trap 'exit 0' INT TERM HUP
  for role; do
    plan "$role"
    "${command[@]}" &
    if [[ $role == scheduler ]]; then started+=($!); else started=($! "${started[@]}"); fi
  done
  wait -n
}

case ${1:-} in
  -h | --help) usage && exit ;;
  '') usage >&2 && exit 2 ;;
esac
read_address
choose_protocol
cpu_percent=${GPUBOOST_CPU_PERCENT:-50}
require_number GPUBOOST_CPU_PERCENT "$cpu_percent" 0 100
for role; do plan "$role"; done # Nothing starts unless all can.
read_config
if [[ " $* " == *" scheduler "* ]]; then choose_state_path; fi
if (($# == 1)); then exec "${command[@]}"; fi
run_together "$@"
