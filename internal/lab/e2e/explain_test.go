package e2e

import (
	"encoding/json"
	"errors"
	"os/exec"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

func explainCheck(t *testing.T, c *lab.Cluster, code int, phrases []string, args ...string) {
	t.Helper()
	cmd := c.Command(lab.ExporterBinary(t),
		append([]string{"check", "--settle=2s", "--node-name=" + c.Name}, args...)...)
	var out []byte
	err := c.Do(func() (err error) { out, err = cmd.CombinedOutput(); return err })
	if exit := (*exec.ExitError)(nil); err != nil && !errors.As(err, &exit) {
		t.Fatal(err)
	}
	for _, phrase := range phrases {
		if cmd.ProcessState.ExitCode() != code || !strings.Contains(string(out), phrase) {
			t.Errorf("check %v exits %d, want %d with %q:\n%s", args, cmd.ProcessState.ExitCode(), code, phrase, out)
		}
	}
}

func TestExplain(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	c.Apply(t, lab.App("cart", 2)...)
	proxy := c.StartProxy(t, lab.ProxyOptions{Backend: lab.NFTables, Version: "1.31"})
	e := c.StartExporter(t, lab.ExporterOptions{})
	e.AwaitSynced(t)
	api := "--kubeconfig=" + e.Kubeconfig
	gone := "[" + lab.EndpointIP(inet.IPv6, 1).String() + "]:8080"

	explainCheck(t, c, 0, []string{"IPv4 is correct", "IPv6 is correct", "Where IPv6 traffic goes", gone}, api,
		"--service=default/cart")
	explainCheck(t, c, 2, []string{"IPv6 is unknown", "could be frozen"})
	explainCheck(t, c, 2, []string{"is unknown: can't list Services"}, api, "--kubernetes.api-server=https://127.0.0.1:1")

	proxy.Relay.Silence()
	c.Apply(t, lab.Slice("cart", inet.IPv6, 0))
	e.AwaitFault(t, inet.IPv6, "stale_endpoint")
	told := []string{"IPv6 is wrong for default/cart: ", "default/cart:http", gone, "IPv4 is correct",
		"kube-proxy reports healthy", "Restarting kube-proxy should fix this"}
	explainCheck(t, c, 1, told, api)
	explainCheck(t, c, 1, []string{`"reason": "stale_endpoint"`}, api, "--output=json")

	_, page := e.Get(t, "/status")
	for _, phrase := range append(told, "removed at", "Recent changes of state") {
		if !strings.Contains(page, phrase) {
			t.Errorf("/status lacks %q:\n%s", phrase, page)
		}
	}
	var status struct {
		Families map[string]struct {
			Mismatches []struct {
				Service  string
				Overdue  bool
				Unwanted []string `json:"unwanted_endpoints"`
			}
		}
	}
	_, body := e.Get(t, "/status?format=json")
	err := json.Unmarshal([]byte(body), &status)
	if m := status.Families["IPv6"].Mismatches; err != nil || len(m) != 1 || m[0].Service != "default/cart" ||
		!m[0].Overdue || m[0].Unwanted[0] != gone {
		t.Errorf("%v:\n%s", err, body)
	}
	if h := e.Health(t); strings.Contains(h.Body, "cart") {
		t.Errorf("/healthz names the Service: %s", h.Body)
	}

	// The advice holds.
	proxy.Relay.Resume()
	proxy.Restart(t)
	e.Await(t, lab.Healthy, lab.Healthy)

	// A wipe can take the way to the API with it.
	c.Run(t, "nft", "flush", "table", "ip", "kube-proxy")
	explainCheck(t, c, 1, []string{"No IPv4 Service works: ", "IPv6 is unknown"}, api,
		"--kubernetes.api-server=https://127.0.0.1:1")
}
