# shellcheck shell=bash
# Linux's NVMe-over-RDMA target, with a RAM disk. Its usual tools only write to the kernel's files, as this does.

readonly NVME_PORT=4420 NQN=nqn.2014-08.org.example:disk TARGET=/sys/kernel/config/nvmet

# serve_nvme IPV4
serve_nvme() {
    local subsystem=$TARGET/subsystems/$NQN port=$TARGET/ports/1
    modprobe brd rd_nr=1 rd_size=65536
    modprobe nvmet-rdma
    mountpoint -q ${TARGET%/*} || mount -t configfs configfs ${TARGET%/*}
    mkdir $subsystem $subsystem/namespaces/1 $port
    echo 1 >$subsystem/attr_allow_any_host
    echo /dev/ram0 >$subsystem/namespaces/1/device_path
    echo 1 >$subsystem/namespaces/1/enable
    echo rdma >$port/addr_trtype
    echo ipv4 >$port/addr_adrfam
    echo "$1" >$port/addr_traddr
    echo $NVME_PORT >$port/addr_trsvcid
    ln -s $subsystem $port/subsystems/
}

stop_nvme() { rm $TARGET/ports/1/subsystems/$NQN; }
