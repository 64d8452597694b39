package lab

import (
	"fmt"
	"os"
	"path/filepath"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"proxyhealth_exporter/internal/node/inet"
)

// The first node's name, and every node's zone.
const (
	NodeName = "node-1"
	Zone     = "zone-a"
)

// Cluster is one dual-stack node and the control plane that it belongs to.
//
//	Outside ── eth0 ┐
//	Pod ────── pod0 ┼ the node
//	Backends ─ eth1 ┘
type Cluster struct {
	*Namespace
	*API

	// Name is the Node's name.
	Name string
	// Outside is a host beyond the cluster, and Pod a client pod on this node.
	Outside, Pod *Namespace
	// Backends owns the addresses of the pods on other nodes.
	Backends *Namespace

	// Only a wired node has these.
	localPods []*Namespace
	caller    *caller
}

// New starts a control plane on a node named [NodeName], with no kube-proxy yet.
// Its etcd is too old for streaming lists, so clients must fall back to plain ones.
func New(t TB, apiServerFlags ...string) *Cluster {
	t.Helper()
	return newCluster(t, Tool(t, "etcd"), apiServerFlags)
}

// NewStreaming is [New] with an etcd that lets the API server stream lists.
func NewStreaming(t TB, apiServerFlags ...string) *Cluster {
	t.Helper()
	return newCluster(t, toolVersion(t, "etcd", "3.5"), apiServerFlags)
}

func newCluster(t TB, etcd string, apiServerFlags []string) *Cluster {
	t.Helper()
	SkipIfQuick(t)
	c := &Cluster{Namespace: NewNamespace(t), Name: NodeName}
	c.wire(t)
	c.API = startAPI(t, c.Namespace, etcd, apiServerFlags)
	c.Apply(t, Node(c.Name))
	return c
}

// AddNode joins another node to the control plane, which costs far less than
// another cluster. Nodes share Services. They have the same addresses, and no
// link between them.
func (a *API) AddNode(t TB, name string) *Cluster {
	t.Helper()
	c := &Cluster{Namespace: NewNamespace(t), API: a, Name: name}
	c.wire(t)
	c.Apply(t, Node(name))
	return c
}

// Node returns the object that the lab creates for a node.
func Node(name string) *corev1.Node {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{
		Name:   name,
		Labels: map[string]string{corev1.LabelHostname: name, corev1.LabelTopologyZone: Zone},
	}}
	for _, f := range inet.Families() {
		node.Spec.PodCIDRs = append(node.Spec.PodCIDRs, NodePodCIDR(f))
		node.Status.Addresses = append(node.Status.Addresses,
			corev1.NodeAddress{Type: corev1.NodeInternalIP, Address: NodeIP(f).String()})
	}
	return node
}

// Connect gives a client on the node its own relay to the API server, and a
// kubeconfig that goes through it. The token is in the file "token" beside it.
func (c *Cluster) Connect(t TB, token string) (relay *Relay, kubeconfig string) {
	t.Helper()
	relay = NewRelay(t, c.Listen(t, "127.0.0.1:0"), c.dial)
	dir := c.mkdir(t, "client")
	for name, content := range map[string]string{
		"ca.crt":     string(c.CA),
		"token":      token,
		"kubeconfig": fmt.Sprintf(kubeconfigTemplate, relay.Addr(), dir),
	} {
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
	}
	return relay, filepath.Join(dir, "kubeconfig")
}

const kubeconfigTemplate = `apiVersion: v1
kind: Config
current-context: lab
contexts: [{name: lab, context: {cluster: lab, user: lab}}]
clusters: [{name: lab, cluster: {server: "https://%[1]s", certificate-authority: "%[2]s/ca.crt"}}]
users: [{name: lab, user: {tokenFile: "%[2]s/token"}}]
`

// Kubectl runs kubectl as the administrator, and returns its standard output.
func (c *Cluster) Kubectl(t TB, stdin string, args ...string) string {
	t.Helper()
	_, kubeconfig := c.Connect(t, AdminToken)
	return c.Pipe(t, stdin, Tool(t, "kubectl"), append([]string{"--kubeconfig=" + kubeconfig}, args...)...)
}
