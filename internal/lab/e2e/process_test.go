package e2e

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"golang.org/x/crypto/bcrypt"

	"proxyhealth_exporter/internal/lab"
)

func TestBadInput(t *testing.T) {
	t.Parallel()
	n := lab.NewNamespace(t)
	garbage := n.WriteFile(t, "garbage.yaml", "clusters: [\n\tnot yaml")
	for name, tc := range map[string]struct{ arg, env, cause string }{
		"unknown flag":         {arg: "--no-such-flag", cause: "no-such-flag"},
		"unknown command":      {arg: "frobnicate", cause: "frobnicate"},
		"bad duration":         {arg: "--health.stale-after=soon", cause: "stale-after"},
		"negative duration":    {arg: "--health.stale-after=-1s", cause: "stale-after"},
		"bad log level":        {arg: "--log.level=loud", cause: "loud"},
		"bad Service name":     {arg: "--health.ignore-service=web", cause: "ignore-service"},
		"bad address":          {arg: "--web.listen-address=nonsense", cause: "nonsense"},
		"missing web config":   {arg: "--web.config.file=/no/such/web.yaml", cause: "/no/such/web.yaml"},
		"missing kubeconfig":   {arg: "--kubeconfig=/no/such/kubeconfig", cause: "/no/such/kubeconfig"},
		"malformed kubeconfig": {arg: "--kubeconfig=" + garbage, cause: garbage},
		"empty kubeconfig":     {arg: "--kubeconfig=" + n.WriteFile(t, "empty", ""), cause: "kubeconfig"},
		"missing KUBECONFIG":   {env: "KUBECONFIG=/no/such/kubeconfig", cause: "/no/such/kubeconfig"},
		"bad variable":         {env: "PROXYHEALTH_HEALTH_STALE_AFTER=soon", cause: "soon"},
	} {
		t.Run(name, func(t *testing.T) {
			cmd := n.Command(lab.ExporterBinary(t), strings.Fields(tc.arg)...)
			cmd.Env = append(cmd.Env, strings.Fields(tc.env)...)
			p := n.StartCommand(t, cmd)
			code, out := p.Wait(t), p.Log()
			if code <= 0 || strings.Count(out, "\n") != 1 || !strings.Contains(out, tc.cause) {
				t.Errorf("want a failure and one line with %q, got exit code %d", tc.cause, code)
			}
		})
	}
}

func TestAddressInUse(t *testing.T) {
	t.Parallel()
	n := lab.NewNamespace(t)
	taken := n.Listen(t, "127.0.0.1:0").Addr().String()
	p := n.Start(t, lab.ExporterBinary(t), "--web.listen-address="+taken)
	if code := p.Wait(t); code <= 0 || !strings.HasSuffix(p.Log(), taken+": bind: address already in use\n") {
		t.Errorf("want a failure that ends with its cause, got exit code %d", code)
	}
}

func TestRoutes(t *testing.T) {
	t.Parallel()
	e := lab.NewNamespace(t).StartExporter(t, lab.ExporterOptions{
		StaleAfter: -1,
		Env:        []string{"PROXYHEALTH_WEB_TELEMETRY_PATH=/scrape", "PROXYHEALTH_HEALTH_STALE_AFTER=77s"},
	})
	for _, tc := range []struct {
		path string
		code int
		text string
	}{
		{"/", http.StatusOK, `href="/scrape"`},
		{"/scrape", http.StatusOK, "\nproxyhealth_stale_after_seconds 77\n"},
		{"/scrape", http.StatusOK, "\nproxyhealth_exporter_build_info{"},
		{"/healthz?ip_family=IPv5", http.StatusBadRequest, "ip_family"},
		{"/metrics", http.StatusNotFound, ""},
		{"/debug/pprof/", http.StatusNotFound, ""},
	} {
		if code, body := e.Get(t, tc.path); code != tc.code || !strings.Contains(body, tc.text) {
			t.Errorf("%s: want %d with %q, got %d: %.2000s", tc.path, tc.code, tc.text, code, body)
		}
	}
	if code := e.Stop(t); code != 0 {
		t.Errorf("exit code %d after SIGTERM", code)
	}
}

func TestTLSAndBasicAuth(t *testing.T) {
	t.Parallel()
	n := lab.NewNamespace(t)
	cert, key := lab.Certificate(t)
	hash, err := bcrypt.GenerateFromPassword([]byte("secret"), bcrypt.MinCost)
	if err != nil {
		t.Fatal(err)
	}
	config := fmt.Sprintf("tls_server_config: {cert_file: %q, key_file: %q}\nbasic_auth_users: {prometheus: %q}\n",
		n.WriteFile(t, "tls.crt", string(cert)), n.WriteFile(t, "tls.key", string(key)), hash)
	e := n.StartExporter(t, lab.ExporterOptions{
		Addr: "127.0.0.1:19249", Flags: []string{"--web.config.file=" + n.WriteFile(t, "web.yaml", config)},
	})

	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(cert)
	client := &http.Client{Transport: &http.Transport{
		DialContext: n.DialContext, TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true,
	}}
	for user, want := range map[string]int{
		"prometheus:secret@": http.StatusOK,
		"prometheus:wrong@":  http.StatusUnauthorized,
		"":                   http.StatusUnauthorized,
	} {
		resp, err := client.Get("https://" + user + "127.0.0.1:19249/metrics")
		if err != nil {
			t.Fatal(err)
		}
		resp.Body.Close()
		if resp.StatusCode != want {
			t.Errorf("as %q: got %d, want %d", user, resp.StatusCode, want)
		}
	}
	if code, _ := e.Get(t, "/metrics"); code == http.StatusOK {
		t.Error("plain HTTP is served beside TLS")
	}
}
