#!/bin/bash
# Runs a Slurm cluster of two nodes on loopback until this script is terminated.
# Usage, as root, with Debian's slurm-wlm and munge installed: cluster.sh EMPTY_DIR FIRST_OF_THREE_PORTS
# Clients find it through SLURM_CONF=EMPTY_DIR/slurm.conf.
set -euo pipefail
dir=$1
port=$2
mkdir -p "$dir"/{state,node1,node2}
export SLURM_CONF=$dir/slurm.conf

cat >"$SLURM_CONF" <<CONF
ClusterName=loopback
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=$port
SlurmUser=root
AuthInfo=socket=$dir/munge.socket,cred_expire=10
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/%n
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/%n.pid
SlurmctldLogFile=$dir/slurmctld.log
SlurmdLogFile=$dir/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
NodeName=node1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=$((port + 1)) CPUs=2
NodeName=node2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=$((port + 2)) CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
CONF

trap 'kill $(jobs -p); wait' EXIT
mungekey --create --keyfile "$dir/munge.key"
munged --foreground --force --key-file "$dir/munge.key" --socket "$dir/munge.socket" \
    --pid-file "$dir/munge.pid" --seed-file "$dir/munge.seed" &
until [ -S "$dir/munge.socket" ]; do sleep 0.1; done
slurmctld -D &
slurmd -D -N node1 &
slurmd -D -N node2 &
wait -n
