# The ConfigMap to mount in node-problem-detector's pods, at /proxyhealth with mode 0555.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kube-system
configMapGenerator:
  - name: proxyhealth-node-problem-detector
    files: [proxyhealth.json, proxyhealth.sh]
    options:
      disableNameSuffixHash: true
