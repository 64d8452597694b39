//go:build cluster

package shiptest

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/http"
	"net/netip"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/yaml"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// The Secrets' names are those of docs/deploy.md and deploy/sidecar/secure.yaml.
const (
	tlsSecret  = name + "-tls"
	authSecret = name + "-auth"
	otherPort  = 19300
)

// createWebSecrets runs the commands of docs/deploy.md as written.
func (c cluster) createWebSecrets(t *testing.T) {
	t.Helper()
	c.sh(t, "cd "+c.Dir+"\n"+shellBlocks(t, "deploy.md", "TLS and authentication")[0])
}

var shellBlock = regexp.MustCompile("(?s)```sh\n(.*?)```")

// shellBlocks returns the commands in one second-level section of a page.
func shellBlocks(t *testing.T, page, heading string) (blocks []string) {
	t.Helper()
	_, section, _ := strings.Cut(read(t, root+"/docs/"+page), "\n## "+heading+"\n")
	section, _, _ = strings.Cut(section, "\n## ")
	for _, match := range shellBlock.FindAllStringSubmatch(section, -1) {
		blocks = append(blocks, match[1])
	}
	if len(blocks) == 0 {
		t.Fatalf("docs/%s has no commands under %q", page, heading)
	}
	return blocks
}

func (c cluster) secret(t *testing.T, secret, key string) string {
	t.Helper()
	var s corev1.Secret
	must(t, c.Request(http.MethodGet, "/api/v1/namespaces/kube-system/secrets/"+secret, nil, &s))
	if len(s.Data[key]) == 0 {
		t.Fatalf("the Secret %s has no key %q", secret, key)
	}
	return string(s.Data[key])
}

// checkSecured wants each exporter to refuse plain HTTP, and to want the password if it has one.
func (c cluster) checkSecured(t *testing.T, port uint16, hasPassword bool) {
	t.Helper()
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(c.secret(t, tlsSecret, "ca.crt")))
	verify := &tls.Config{RootCAs: roots, ServerName: name}
	transport := &http.Transport{DialContext: c.DialContext, TLSClientConfig: verify}
	defer transport.CloseIdleConnections()
	client := &http.Client{Transport: transport, Timeout: lab.Patience}

	want := map[string]int{"http://": http.StatusBadRequest, "https://": http.StatusOK}
	if hasPassword {
		user := c.secret(t, authSecret, "username")
		want["https://"] = http.StatusUnauthorized
		want["https://"+user+":wrong@"] = http.StatusUnauthorized
		want["https://"+user+":"+c.secret(t, authSecret, "password")+"@"] = http.StatusOK
	}
	for _, n := range c.Nodes {
		for prefix, code := range want {
			c.Eventually(t, func() error {
				resp, err := client.Get(fmt.Sprint(prefix, netip.AddrPortFrom(n.IP(inet.IPv6), port), "/metrics"))
				if err != nil {
					return err
				}
				defer resp.Body.Close()
				if resp.StatusCode != code {
					return fmt.Errorf("%s: want %d, got %s", resp.Request.URL.Redacted(), code, resp.Status)
				}
				return nil
			})
		}
	}
}

// podMonitorConfig does the Prometheus operator's work on the installed PodMonitor.
func (c cluster) podMonitorConfig(t *testing.T) string {
	t.Helper()
	type secretKey struct{ Name, Key string }
	var monitor struct {
		Spec struct {
			NamespaceSelector   struct{ MatchNames []string }
			Selector            struct{ MatchLabels map[string]string }
			PodMetricsEndpoints []struct {
				Interval, Scheme string
				TLSConfig        struct {
					ServerName string
					CA         struct{ Secret secretKey }
				}
				BasicAuth   struct{ Username, Password secretKey }
				Relabelings []object
			}
		}
	}
	const monitors = "/apis/monitoring.coreos.com/v1/namespaces/kube-system/podmonitors/"
	must(t, c.Request(http.MethodGet, monitors+name, nil, &monitor))
	value := func(k secretKey) string { return c.secret(t, k.Name, k.Key) }
	endpoint := monitor.Spec.PodMetricsEndpoints[0]
	config, err := yaml.Marshal(object{"scrape_configs": []object{{
		"job_name": "podMonitor", "scrape_interval": endpoint.Interval, "scheme": endpoint.Scheme,
		"tls_config": object{
			"server_name": endpoint.TLSConfig.ServerName,
			"ca_file":     c.WriteFile(t, "scrape-ca.crt", value(endpoint.TLSConfig.CA.Secret)),
		},
		"basic_auth": object{
			"username": value(endpoint.BasicAuth.Username), "password": value(endpoint.BasicAuth.Password),
		},
		"kubernetes_sd_configs": []object{{
			"role": "pod", "kubeconfig_file": c.Kubeconfig,
			"namespaces": object{"names": monitor.Spec.NamespaceSelector.MatchNames},
			"selectors":  []object{{"role": "pod", "label": labels.FormatLabels(monitor.Spec.Selector.MatchLabels)}},
		}},
		"relabel_configs": endpoint.Relabelings,
	}}})
	must(t, err)
	return strings.NewReplacer("sourceLabels", "source_labels", "targetLabel", "target_label").Replace(string(config))
}
