package shiptest

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/http"
	"testing"

	flowcontrolv1 "k8s.io/api/flowcontrol/v1"

	"proxyhealth_exporter/internal/lab"
)

// checkPriority asks the API server which priority level it gives each client's lists.
func checkPriority(t *testing.T, c *lab.Cluster) {
	const account = "system:serviceaccount:kube-system:"
	exporterShares := func() int32 { return sharesOf(t, c, account+name) }
	proxy, kubelet := sharesOf(t, c, account+"kube-proxy"), sharesOf(t, c, "system:node:node-1", "system:nodes")
	if got := exporterShares(); got != proxy {
		t.Errorf("without the FlowSchema, want kube-proxy's %d shares, got %d", proxy, got)
	}

	strict(t, c, render(t, "--set=flowSchema.enabled=true", "-s", "templates/flowschema.yaml"), "apply", "-f", "-")
	lab.Eventually(t, func() error {
		if got := exporterShares(); got >= min(proxy, kubelet) {
			return fmt.Errorf("the exporter has %d shares, kube-proxy %d and the kubelet %d", got, proxy, kubelet)
		}
		return nil
	})
	if got := sharesOf(t, c, account+"kube-proxy"); got != proxy {
		t.Errorf("kube-proxy went from %d shares to %d", proxy, got)
	}
}

// sharesOf lists Services as a user, and returns the shares of the level that the answer names.
func sharesOf(t *testing.T, c *lab.Cluster, user string, groups ...string) int32 {
	t.Helper()
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(c.CA)
	transport := &http.Transport{DialContext: c.DialContext, TLSClientConfig: &tls.Config{RootCAs: roots}}
	defer transport.CloseIdleConnections()
	req, err := http.NewRequest(http.MethodGet, "https://"+lab.APIAddr+"/api/v1/services", nil)
	must(t, err)
	req.Header = http.Header{
		"Authorization": {"Bearer " + lab.AdminToken}, "Impersonate-User": {user}, "Impersonate-Group": groups,
	}
	resp, err := transport.RoundTrip(req)
	must(t, err)
	defer resp.Body.Close()

	var levels flowcontrolv1.PriorityLevelConfigurationList
	const path = "/apis/flowcontrol.apiserver.k8s.io/v1/prioritylevelconfigurations"
	must(t, c.Request(http.MethodGet, path, nil, &levels))
	uid := resp.Header.Get(flowcontrolv1.ResponseHeaderMatchedPriorityLevelConfigurationUID)
	for _, level := range levels.Items {
		if string(level.UID) == uid && level.Spec.Limited != nil {
			return *level.Spec.Limited.NominalConcurrencyShares
		}
	}
	t.Fatalf("%s: the answer, %s, names no limited priority level", user, resp.Status)
	return 0
}
