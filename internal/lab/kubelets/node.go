package kubelets

import (
	_ "embed"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

const nodeCount = 2

var (
	//go:embed node.sh
	nodeScript string
	//go:embed containerd.toml
	containerdConfig string
	//go:embed kubelet.yaml
	kubeletConfig string
)

const cniConfig = `{"cniVersion": "0.4.0", "name": "pods", "plugins": [{
	"type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true, "ipMasq": false,
	"ipam": {"type": "host-local", "ranges": [[{"subnet": %q}], [{"subnet": %q}]],
		"routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]}}]}`

// Node is a machine with a kubelet. Commands run in its Namespace act on its network, as root's shell there would.
type Node struct {
	*lab.Namespace
	Name string

	number  int
	process *lab.Process
}

// IP returns the node's address.
func (n *Node) IP(f inet.Family) netip.Addr { return linkIP(f, n.number) }

// linkIP returns a node's address on br0, where number 0 is the control plane.
func linkIP(f inet.Family, number int) netip.Addr {
	return netip.MustParseAddr(fmt.Sprintf(inet.PerFamily[string]{"198.51.100.%d", "2001:db8:1::%d"}[f], 10+number))
}

func podCIDR(f inet.Family, number int) string {
	return fmt.Sprintf(inet.PerFamily[string]{"10.244.%d.0/24", "fd00:10:244:%d::/64"}[f], number)
}

func (c *Cluster) startNode(t lab.TB, number int, cgroups []string, images string) *Node {
	t.Helper()
	n := &Node{Namespace: lab.NewNamespace(t), Name: fmt.Sprint("node-", number), number: number}
	c.wire(t, n)
	v4, v6 := podCIDR(inet.IPv4, number), podCIDR(inet.IPv6, number)
	c.Apply(t, &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: n.Name}, Spec: corev1.NodeSpec{PodCIDRs: []string{v4, v6}},
	})

	n.WriteFile(t, "kubeconfig", kubeconfig(c.CA))
	n.WriteFile(t, "containerd.toml", containerdConfig)
	n.WriteFile(t, "kubelet.yaml", kubeletConfig)
	n.WriteFile(t, "pods.conflist", fmt.Sprintf(cniConfig, v4, v6))
	// When unshare's child ends, the kernel ends the node's other processes, containers included.
	cmd := n.Command(lab.Tool(t, "unshare"), "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child",
		"--mount-proc", "bash", n.WriteFile(t, "node.sh", nodeScript))
	cmd.Env = append(cmd.Env,
		"NODE_NAME="+n.Name,
		fmt.Sprintf("NODE_IPS=%s,%s", n.IP(inet.IPv4), n.IP(inet.IPv6)),
		"CGROUPS="+strings.Join(cgroups, " "),
		"IMAGES="+images,
		"KUBELET="+lab.Tool(t, "kubelet"),
		"CONTAINERD_BIN="+unpacked(t, "containerd", "usr/bin"),
		"CNI_BIN="+unpacked(t, "containernetworking-plugins", "usr/lib/cni"))
	n.process = n.StartCommand(t, cmd)
	return n
}

// wire joins a node to br0, with a route to the pods of each other node.
func (c *Cluster) wire(t lab.TB, n *Node) {
	t.Helper()
	for key, value := range map[string]string{
		"net/ipv4/ip_forward": "1", "net/ipv6/conf/all/forwarding": "1",
		"net/ipv6/conf/all/accept_dad": "0", "net/ipv6/conf/default/accept_dad": "0",
		"net/bridge/bridge-nf-call-iptables": "1", "net/bridge/bridge-nf-call-ip6tables": "1",
	} {
		n.Sysctl(t, key, value)
	}
	c.Pipe(t, fmt.Sprintf("link add %s type veth peer name eth0 netns %s\nlink set %[1]s master br0 up\n",
		n.Name, n.Path()), "ip", "-batch", "-")
	var script strings.Builder
	fmt.Fprintf(&script, "link set eth0 up\naddress add %s/24 dev eth0\naddress add %s/64 dev eth0 nodad\n",
		n.IP(inet.IPv4), n.IP(inet.IPv6))
	for _, f := range inet.Families() {
		fmt.Fprintf(&script, "route add default via %s\n", linkIP(f, 0))
		for other := 1; other <= nodeCount; other++ {
			if other != n.number {
				fmt.Fprintf(&script, "route add %s via %s\n", podCIDR(f, other), linkIP(f, other))
			}
		}
	}
	n.Pipe(t, script.String(), "ip", "-batch", "-")
}

// unpacked returns a path inside a Debian package that scripts/install-tools has unpacked.
func unpacked(t lab.TB, pkg, path string) string {
	t.Helper()
	path = filepath.Join(lab.CacheDir(t), pkg, path)
	if _, err := os.Stat(path); err != nil {
		t.Fatalf("%v; `make tools` installs it", err)
	}
	return path
}
