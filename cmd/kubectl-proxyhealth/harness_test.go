package main

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/cli-runtime/pkg/genericiooptions"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

func TestMain(m *testing.M) { lab.Main(m) }

// cluster is a real API server with no kubelet. Every pod has the address of the server's own node, so the pod proxy
// reaches whatever listens there on the pod's port. What needs a kubelet is tested in internal/lab/shiptest.
type cluster struct {
	*lab.Cluster
	kubeconfig string
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newCluster(t *testing.T) *cluster {
	c := &cluster{Cluster: lab.New(t, "--disable-admission-plugins=ServiceAccount")}
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	relay := lab.NewRelay(t, l, func(ctx context.Context) (net.Conn, error) { return c.DialContext(ctx, "tcp", lab.APIAddr) })
	c.kubeconfig = filepath.Join(t.TempDir(), "kubeconfig")
	must(t, os.WriteFile(c.kubeconfig, fmt.Appendf(nil, `{current-context: c, users: [{name: u, user: {token: %s}}],
  contexts: [{name: c, context: {cluster: c, user: u, namespace: shop}}],
  clusters: [{name: c, cluster: {server: "https://%s", certificate-authority: %q}}]}`,
		lab.AdminToken, relay.Addr(), c.WriteFile(t, "ca.crt", string(c.CA))), 0o600))
	return c
}

type result struct {
	code           int
	stdout, stderr string
}

func (c *cluster) plugin(t *testing.T, args ...string) result {
	return c.pluginUntil(t.Context(), args...)
}

// pluginUntil ends the plugin with ctx, as Ctrl-C does.
func (c *cluster) pluginUntil(ctx context.Context, args ...string) result {
	streams, _, stdout, stderr := genericiooptions.NewTestIOStreams()
	code := run(ctx, append(args, "--kubeconfig="+c.kubeconfig), streams)
	return result{code, stdout.String(), stderr.String()}
}

func address(port int) string {
	return netip.AddrPortFrom(lab.NodeIP(inet.IPv4), uint16(port)).String()
}

// simulate serves in place of an exporter.
func (c *cluster) simulate(t *testing.T, port int, handler http.HandlerFunc) {
	s := &httptest.Server{Listener: c.Listen(t, address(port)), Config: &http.Server{Handler: handler}}
	s.Start()
	t.Cleanup(func() { s.CloseClientConnections(); s.Close() })
}

func answers(code int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(code)
		fmt.Fprint(w, body)
	}
}

func hangs(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }

// As in the first release, the families lack blocked, and the healthy node lacks kube_proxy_version.
const (
	healthyFamily = `{"state":"healthy","backend":"nftables","lag_seconds":0,"reasons":[],"message":"fine"}`
	staleFamily   = `{"state":"stale","backend":"nftables","lag_seconds":843.2,"reasons":["stale_endpoint"]}`
	healthyNode   = `{"healthy":true,"families":{"IPv4":` + healthyFamily + `,"IPv6":` + healthyFamily + `}}`
	staleNode     = `{"healthy":false,"kube_proxy_version":"1.33.4",` +
		`"families":{"IPv4":` + healthyFamily + `,"IPv6":` + staleFamily + `}}`
)

func node(name, kernel string) *corev1.Node {
	n := lab.Node(name)
	n.Status.NodeInfo.KernelVersion = kernel
	return n
}

func exporterPod(node string, port int) *corev1.Pod {
	ip := lab.NodeIP(inet.IPv4).String()
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: metav1.NamespaceSystem, Name: "exporter-" + node,
			Labels:      map[string]string{"proxyhealth-exporter/scrape": "true"},
			Annotations: map[string]string{"proxyhealth-exporter/port": strconv.Itoa(port)},
		},
		Spec: corev1.PodSpec{
			NodeName: node, HostNetwork: true, Containers: []corev1.Container{{Name: "proxyhealth-exporter", Image: "exporter"}},
		},
		Status: corev1.PodStatus{Phase: corev1.PodRunning, PodIP: ip, HostIP: ip},
	}
}

func (c *cluster) addNode(n *corev1.Node) error {
	return c.Request(http.MethodPost, "/api/v1/nodes", n, nil)
}

func (c *cluster) addPod(p *corev1.Pod) error {
	pods := "/api/v1/namespaces/" + p.Namespace + "/pods"
	return cmp.Or(c.Request(http.MethodPost, pods, p, nil), c.Request(http.MethodPut, pods+"/"+p.Name+"/status", p, nil))
}
