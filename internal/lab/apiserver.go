package lab

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"encoding/pem"
	"net"
	"net/http"
	"time"

	"proxyhealth_exporter/internal/node/inet"
)

// The API server's bearer tokens. Each but the first is bound to
// system:node-proxier alone, under the user name that its value starts with.
const (
	AdminToken    = "admin-token"
	ProxyToken    = "kube-proxy-token"
	ExporterToken = "exporter-token"
)

// APIAddr is where the API server listens, on the node that [New] made. It also
// answers on that node's other addresses.
const APIAddr = "127.0.0.1:6443"

const (
	tokenFile = AdminToken + ",admin,1,system:masters\n" +
		ProxyToken + ",kube-proxy,2,proxiers\n" +
		ExporterToken + ",exporter,3,proxiers\n"
	proxierBinding = `{"metadata": {"name": "proxiers"},
		"roleRef": {"kind": "ClusterRole", "name": "system:node-proxier"},
		"subjects": [{"kind": "Group", "name": "proxiers"}]}`
	proxierReview = `{"spec": {"groups": ["proxiers"], "resourceAttributes": {"verb": "list", "resource": "services"}}}`
)

// API is a control plane: etcd and kube-apiserver, with no controllers.
type API struct {
	// CA is the certificate that clients trust, in PEM.
	CA []byte
	// Server is kube-apiserver. Kill it to make the API unreachable.
	Server *Process

	dial   func(context.Context) (net.Conn, error)
	client *http.Client
}

// AttachAPI returns a handle, without Server, on a control plane that another process runs.
func AttachAPI(t TB, ca []byte, dial func(context.Context) (net.Conn, error)) *API {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(ca)
	client := &http.Client{Timeout: Patience, Transport: &http.Transport{
		DialContext:         func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx) },
		TLSClientConfig:     &tls.Config{RootCAs: roots},
		MaxIdleConnsPerHost: 32,
	}}
	t.Cleanup(client.CloseIdleConnections)
	return &API{CA: ca, dial: dial, client: client}
}

func startAPI(t TB, n *Namespace, etcdPath string, flags []string) *API {
	t.Helper()
	const etcdURL = "http://127.0.0.1:2379"
	etcd := n.Start(t, etcdPath, "--data-dir="+n.mkdir(t, "etcd"), "--logger=zap", "--log-level=warn",
		"--listen-client-urls="+etcdURL, "--advertise-client-urls="+etcdURL,
		"--heartbeat-interval=20", "--election-timeout=100")

	cert, key := Certificate(t)
	keyFile := n.WriteFile(t, "apiserver.key", string(key))
	a := AttachAPI(t, cert, func(ctx context.Context) (net.Conn, error) { return n.DialContext(ctx, "tcp", APIAddr) })
	etcd.Eventually(t, func() error {
		_, _, err := n.Get(etcdURL + "/health")
		return err
	})
	server := n.Command(Tool(t, "kube-apiserver"), append([]string{
		"--etcd-servers=" + etcdURL,
		"--advertise-address=" + NodeIP(inet.IPv4).String(),
		"--tls-cert-file=" + n.WriteFile(t, "apiserver.crt", string(cert)),
		"--tls-private-key-file=" + keyFile,
		"--token-auth-file=" + n.WriteFile(t, "tokens.csv", tokenFile),
		"--authorization-mode=RBAC",
		"--service-cluster-ip-range=" + ServiceCIDRs,
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file=" + keyFile,
		"--service-account-signing-key-file=" + keyFile,
		"--shutdown-watch-termination-grace-period=1s",
	}, flags...)...)
	server.Env = append(server.Env, "GOGC=400") // most of a start is spent collecting garbage
	a.Server = n.StartCommand(t, server)
	a.awaitReady(t)

	must(t, a.Request(http.MethodPost, "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings",
		json.RawMessage(proxierBinding), nil))
	a.Server.Eventually(t, a.proxiersAllowed)
	// The server creates this Service after it is ready, and no test expects a late arrival.
	a.Server.Eventually(t, func() error {
		return a.Request(http.MethodGet, "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes", nil,
			nil)
	})
	return a
}

// RestartAPI kills kube-apiserver if it is running, starts it, and waits until it is ready.
func (a *API) RestartAPI(t TB) {
	t.Helper()
	a.Server.Restart(t)
	a.awaitReady(t)
}

func (a *API) awaitReady(t TB) {
	t.Helper()
	a.Server.Eventually(t, func() error { return a.Request(http.MethodGet, "/readyz", nil, nil) })
}

func (a *API) proxiersAllowed() error {
	var review struct {
		Status struct {
			Allowed bool `json:"allowed"`
		} `json:"status"`
	}
	err := a.Request(http.MethodPost, "/apis/authorization.k8s.io/v1/subjectaccessreviews",
		json.RawMessage(proxierReview), &review)
	if err == nil && !review.Status.Allowed {
		return &APIError{Code: http.StatusForbidden, Message: "system:node-proxier is not bound yet"}
	}
	return err
}

// Certificate returns a self-signed certificate and its key, in PEM, valid for
// loopback, the node and the kubernetes Service.
func Certificate(t TB) (cert, key []byte) {
	t.Helper()
	private, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(t, err)
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: "lab"},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().AddDate(1, 0, 0),
		IsCA: true, BasicConstraintsValid: true,
		KeyUsage: x509.KeyUsageDigitalSignature | x509.KeyUsageCertSign,
		DNSNames: []string{"localhost", "kubernetes.default.svc"},
		IPAddresses: []net.IP{
			net.IPv4(127, 0, 0, 1), net.IPv6loopback, net.IPv4(10, 96, 0, 1),
			NodeIP(inet.IPv4).AsSlice(), NodeIP(inet.IPv6).AsSlice(),
		},
	}
	certDER, err := x509.CreateCertificate(rand.Reader, template, template, private.Public(), private)
	must(t, err)
	keyDER, err := x509.MarshalECPrivateKey(private)
	must(t, err)
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER}),
		pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: keyDER})
}
