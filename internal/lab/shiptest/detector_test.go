package shiptest

import (
	"errors"
	"fmt"
	"os/exec"
	"path"
	"strings"
	"testing"
	"time"

	"golang.org/x/crypto/bcrypt"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/util/cert"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// detector runs the plugin as node-problem-detector does, by the shipped configuration:
// https://github.com/kubernetes/node-problem-detector/blob/v0.8.19/docs/custom_plugin_monitor.md
type detector struct {
	node      *lab.Cluster
	plugin    string
	timeout   time.Duration
	maxOutput int
	env       []string
}

// newDetector mounts the ConfigMap, and checks what node-problem-detector checks when it starts.
func newDetector(t *testing.T, node *lab.Cluster) detector {
	t.Helper()
	const dir = root + "/deploy/node-problem-detector"
	files := parse[corev1.ConfigMap](t, run(t, ".", lab.Tool(t, "kubectl"), "kustomize", dir)).Data
	config := parse[struct {
		Plugin       string
		PluginConfig struct {
			Timeout   string
			MaxOutput int `json:"max_output_length"`
		}
		Conditions []struct{ Type, Reason string }
		Rules      []struct{ Type, Condition, Path string }
	}](t, files["proxyhealth.json"])
	rule := config.Rules[0]
	if config.Plugin != "custom" || rule.Type != "permanent" || rule.Condition != config.Conditions[0].Type ||
		files[path.Base(rule.Path)] == "" {
		t.Fatalf("node-problem-detector would refuse %+v", config)
	}
	if reason := config.Conditions[0].Reason; reason != "ProxyHealthCheck" {
		t.Errorf("an Unknown condition would have the reason %s, and it must claim nothing", reason)
	}
	timeout, err := time.ParseDuration(config.PluginConfig.Timeout)
	must(t, err)
	return detector{node, dir + "/" + path.Base(rule.Path), timeout, config.PluginConfig.MaxOutput, nil}
}

func (d detector) with(env ...string) detector {
	d.env = env
	return d
}

// want runs the plugin once, and checks the condition's status and part of its message.
func (d detector) want(t *testing.T, status corev1.ConditionStatus, message string) {
	t.Helper()
	var out strings.Builder
	cmd := d.node.Command(d.plugin)
	cmd.Env, cmd.Stdout = append(cmd.Env, d.env...), &out
	start := time.Now()
	err := d.node.Do(cmd.Run)
	got := corev1.ConditionFalse
	if exit, ok := errors.AsType[*exec.ExitError](err); !ok {
		must(t, err)
	} else if got = corev1.ConditionUnknown; exit.ExitCode() == 1 {
		got = corev1.ConditionTrue
	}
	if got != status || !strings.Contains(out.String(), message) {
		t.Errorf("the condition is %s with %q, want %s with %q", got, &out, status, message)
	}
	if took := time.Since(start); took > d.timeout || out.Len() > d.maxOutput {
		t.Errorf("%d bytes after %s would be cut short", out.Len(), took)
	}
}

func TestNodeProblemDetector(t *testing.T) {
	t.Parallel()
	lab.SkipIfQuick(t)
	if !lab.Isolated() {
		run(t, root, "go", "list", "-deps", ".") // Downloads what the lab's build reads.
		rerunInLab(t)
		return
	}
	c := lab.New(t)
	d := newDetector(t, c)
	d.want(t, corev1.ConditionUnknown, "does not answer at 127.0.0.1:19249")

	c.Apply(t, lab.App("web", 2)...)
	proxy := c.StartProxy(t, lab.ProxyOptions{Backend: lab.IPTablesNFT})
	e := c.StartExporter(t, lab.ExporterOptions{Addr: "0.0.0.0:19249"})
	e.Await(t, lab.Healthy, lab.Healthy)
	d.want(t, corev1.ConditionFalse, "match the API")
	d.with("PROXYHEALTH_ADDRESS=::1").want(t, corev1.ConditionFalse, "match the API")
	d.with("PROXYHEALTH_PORT=10256").want(t, corev1.ConditionUnknown, "is not proxyhealth_exporter")
	checkDetectorWithTLS(t, d)

	blackholeServices(t, c, "add")
	e.Eventually(t, func() error { return e.Metrics(t).WantSome("proxyhealth_blocked_frontends") })
	d.want(t, corev1.ConditionTrue, "IPv4 is blocked (no_route)")
	blackholeServices(t, c, "delete")
	e.Eventually(t, func() error { return e.Metrics(t).Want(0, "proxyhealth_blocked_frontends") })
	d.want(t, corev1.ConditionFalse, "match the API")

	proxy.Stop(t)
	e.Relay.Refuse()
	e.Await(t, lab.Unknown, lab.Unknown)
	d.want(t, corev1.ConditionUnknown, "cannot tell about IPv4 and IPv6")

	// Wiped rules are certain even without the API.
	c.Run(t, lab.IPTablesNFT.IPTables(inet.IPv6), "-t", "nat", "-F")
	e.Await(t, lab.Unknown, lab.Stale)
	d.want(t, corev1.ConditionTrue, "IPv6 is stale (")

	e.Freeze()
	defer e.Thaw()
	d.want(t, corev1.ConditionUnknown, "does not answer")
}

func checkDetectorWithTLS(t *testing.T, d detector) {
	const addr = "127.0.0.1:19250"
	dir := t.TempDir()
	certificate, key, err := cert.GenerateSelfSignedCertKey("127.0.0.1", nil, nil)
	must(t, err)
	hash, err := bcrypt.GenerateFromPassword([]byte("right"), bcrypt.MinCost)
	must(t, err)
	ca := write(t, dir+"/tls.crt", string(certificate))
	web := fmt.Sprintf("tls_server_config: {cert_file: %s, key_file: %s}\nbasic_auth_users: {detector: %q}\n",
		ca, write(t, dir+"/tls.key", string(key)), hash)
	_, kubeconfig := d.node.Connect(t, lab.ExporterToken)
	e := d.node.Start(t, lab.ExporterBinary(t), "--web.listen-address="+addr, "--node-name="+d.node.Name,
		"--kubeconfig="+kubeconfig, "--web.config.file="+write(t, dir+"/web.yaml", web))
	defer e.Stop(t)

	curlConfig := func(password string) string {
		return write(t, dir+"/"+password, fmt.Sprintf("cacert = %s\nuser = detector:%s\n", ca, password))
	}
	e.Eventually(t, func() error {
		_, err := d.node.Try("", lab.Tool(t, "curl"), "--fail", "--config", curlConfig("right"), "https://"+addr+"/healthz")
		return err
	})
	const port, config = "PROXYHEALTH_PORT=19250", "PROXYHEALTH_CURL_CONFIG="
	d.with(port, config+curlConfig("right")).want(t, corev1.ConditionFalse, "match the API")
	d.with(port, config+curlConfig("wrong")).want(t, corev1.ConditionUnknown, "HTTP 401")
	d.with(port).want(t, corev1.ConditionUnknown, addr)
}
