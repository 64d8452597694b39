// Package kubelets runs a cluster of two dual-stack nodes with real kubelets
// and containerd, for testing manifests as an operator would apply them.
//
//	control plane ── br0 ┬ node-1 ── cni0 ── pods
//	                     └ node-2 ── cni0 ── pods
//
// The machine stays unchanged. Processes, mounts and interfaces live in the
// lab's namespaces, and go with them. Cgroups are the one thing that no
// namespace takes away, so [Confine] makes and removes them from outside.
//
// A test fails if a process, mount or cgroup is left, or if a setting of the machine has changed. A guard process
// removes the cluster if the test is killed, or after 20 minutes.
package kubelets

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"path/filepath"
	"strings"

	appsv1 "k8s.io/api/apps/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// Cluster is a control plane with its scheduler and controller manager, and its nodes.
type Cluster struct {
	// Cluster is the control plane and its network namespace, which is also the
	// operator's machine. It runs no kubelet.
	*lab.Cluster
	Nodes []*Node
	// Kubeconfig is the administrator's. It works on the nodes too.
	Kubeconfig string
}

// Options describes a cluster.
type Options struct {
	// ProxyMode is "iptables" or "nftables".
	ProxyMode string
	// Images are loaded on each node, since there is no registry.
	Images []Image
}

// New starts a cluster, and returns once kubeadm's kube-proxy DaemonSet runs on
// every node. It must be called in the lab, under [Confine].
func New(t lab.TB, o Options) *Cluster {
	t.Helper()
	cgroups := joinCgroups(t)
	c := &Cluster{Cluster: lab.NewStreaming(t,
		"--allow-privileged=true", "--kubelet-preferred-address-types=InternalIP")}
	c.Delete(t, lab.Node(c.Name))
	c.Kubeconfig = c.WriteFile(t, "admin.conf", kubeconfig(c.CA))
	c.startControllers(t)

	c.Pipe(t, "link add br0 type bridge\nlink set br0 up\n"+
		fmt.Sprintf("address add %s/24 dev br0\naddress add %s/64 dev br0 nodad\n",
			linkIP(inet.IPv4, 0), linkIP(inet.IPv6, 0)),
		"ip", "-batch", "-")
	images := filepath.Join(c.Dir, "images")
	for i, image := range append(o.Images, busyboxImage(t), kubeProxyImage(t)) {
		image.write(t, c.Namespace, filepath.Join(images, fmt.Sprint(i)+".tar"))
	}
	for number := 1; number <= nodeCount; number++ {
		c.Nodes = append(c.Nodes, c.startNode(t, number, cgroups, images))
	}

	c.describeOnFailure(t)

	c.Run(t, lab.Tool(t, "kubeadm"), "init", "phase", "addon", "kube-proxy", "--kubeconfig="+c.Kubeconfig,
		"--config="+c.WriteFile(t, "kubeadm.yaml",
			fmt.Sprintf(kubeadmConfig, apiAddr(), lab.PodCIDRs, lab.ServiceCIDRs, o.ProxyMode)))
	c.AwaitDaemonSet(t, "kube-proxy")
	return c
}

const kubeadmConfig = `apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v` + kubernetesVersion + `
imageRepository: localhost
controlPlaneEndpoint: %q
networking: {podSubnet: %q, serviceSubnet: %q}
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: %s
# The size of the conntrack table is the whole machine's.
conntrack: {maxPerCore: 0}
# Lowering the score takes CAP_SYS_RESOURCE, which a sandbox may lack.
oomScoreAdj: 0
`

func apiAddr() string { return lab.NodeIP(inet.IPv4).String() + ":6443" }

func kubeconfig(ca []byte) string {
	return fmt.Sprintf(`apiVersion: v1
kind: Config
current-context: lab
contexts: [{name: lab, context: {cluster: lab, user: lab}}]
clusters: [{name: lab, cluster: {server: "https://%s", certificate-authority-data: %s}}]
users: [{name: lab, user: {token: %s}}]
`, apiAddr(), base64.StdEncoding.EncodeToString(ca), lab.AdminToken)
}

func (c *Cluster) startControllers(t lab.TB) {
	t.Helper()
	common := []string{"--kubeconfig=" + c.Kubeconfig, "--leader-elect=false", "--secure-port=0"}
	c.Start(t, lab.Tool(t, "kube-scheduler"), common...)
	c.Start(t, lab.Tool(t, "kube-controller-manager"), append(common,
		"--root-ca-file="+c.WriteFile(t, "root-ca.crt", string(c.CA)),
		// It would create its default directory on the machine.
		"--flex-volume-plugin-dir="+filepath.Join(c.Dir, "volume-plugins"))...)
}

// AwaitDaemonSet waits until each node has a ready pod from the present template of a DaemonSet in kube-system.
func (c *Cluster) AwaitDaemonSet(t lab.TB, name string) {
	t.Helper()
	c.Eventually(t, func() error {
		var ds appsv1.DaemonSet
		err := c.Request(http.MethodGet, "/apis/apps/v1/namespaces/kube-system/daemonsets/"+name, nil, &ds)
		if err != nil {
			return err
		}
		if s := ds.Status; s.ObservedGeneration != ds.Generation ||
			s.UpdatedNumberScheduled != nodeCount || s.NumberReady != nodeCount {
			return fmt.Errorf("DaemonSet %s, at generation %d: %+v", name, ds.Generation, s)
		}
		return nil
	})
}

// Eventually is [lab.Eventually], but gives up as soon as a node has stopped.
func (c *Cluster) Eventually(t lab.TB, check func() error) {
	t.Helper()
	lab.Eventually(t, func() error {
		t.Helper()
		for _, n := range c.Nodes {
			if !n.process.Running() {
				t.Fatalf("%s has stopped", n.Name)
			}
		}
		return check()
	})
}

// describeOnFailure shows what an operator would look at first.
func (c *Cluster) describeOnFailure(t lab.TB) {
	t.Cleanup(func() {
		if !t.Failed() {
			return
		}
		for _, command := range []string{
			"get nodes,pods --all-namespaces --output=wide",
			"get events --all-namespaces --field-selector=type=Warning",
			"logs --namespace=kube-system --selector=!none --all-containers --prefix --tail=15 --ignore-errors",
		} {
			out, err := c.Try("", lab.Tool(t, "kubectl"),
				append(strings.Fields(command), "--kubeconfig="+c.Kubeconfig)...)
			t.Logf("kubectl %s: %v\n%s", command, err, out)
		}
	})
}

func must(t lab.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}
