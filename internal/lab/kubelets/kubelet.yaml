apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
failSwapOn: false
resolvConf: ""
# Nothing outside the lab can reach the node.
authentication:
  anonymous: {enabled: true}
  webhook: {enabled: false}
authorization: {mode: AlwaysAllow}
# A sandbox may lack CAP_SYS_RESOURCE, which a lower score or a higher limit takes.
oomScoreAdj: 0
maxOpenFiles: 4096
# The node sees the machine's memory, and an image cannot be pulled again.
evictionHard: {memory.available: 0%, nodefs.available: 0%, nodefs.inodesFree: 0%, imagefs.available: 0%}
imageGCHighThresholdPercent: 100
