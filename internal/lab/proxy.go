package lab

import (
	"cmp"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"proxyhealth_exporter/internal/node/inet"
)

// kube-proxy's default addresses, on the node.
const (
	ProxyMetricsURL = "http://127.0.0.1:10249"
	ProxyHealthURL  = "http://127.0.0.1:10256"
)

// ProxyOptions choose a kube-proxy. Only Backend is required.
type ProxyOptions struct {
	Backend Backend
	// Version is one of [ProxyVersions] or its start, such as "1.25". The default is the newest.
	Version string
	// NodeName replaces the right one.
	NodeName string
	// Flags come last, so they override the lab's, which shorten the minimum sync period to 100ms.
	Flags []string
	// Failing lists the families whose writes fail from start-up.
	Failing []inet.Family
	// QuickFirstSync spares iptables-nft-restore minutes on a first sync of thousands of Services.
	QuickFirstSync bool
}

// Proxy is a running kube-proxy.
type Proxy struct {
	*Process
	// Relay carries its connections to the API server.
	Relay   *Relay
	Backend Backend

	wrappers string
}

// StartProxy starts kube-proxy, and waits until it serves metrics, which may be
// before its first sync. A node runs one at a time.
func (c *Cluster) StartProxy(t TB, o ProxyOptions) *Proxy {
	t.Helper()
	versions := ProxyVersions()
	version := cmp.Or(o.Version, versions[len(versions)-1])
	relay, kubeconfig := c.Connect(t, ProxyToken)
	p := &Proxy{Relay: relay, Backend: o.Backend, wrappers: c.mkdir(t, "wrappers")}
	p.writeWrappers(t)
	if o.QuickFirstSync && o.Backend == IPTablesNFT {
		for _, f := range inet.Families() {
			must(t, os.WriteFile(p.marker(f)+".quick", nil, 0o600))
		}
	}
	for _, f := range o.Failing {
		p.FailWrites(t, f)
	}

	args := []string{
		"--kubeconfig=" + kubeconfig,
		"--hostname-override=" + cmp.Or(o.NodeName, c.Name),
		"--proxy-mode=" + o.Backend.Mode(),
		"--cluster-cidr=" + PodCIDRs,
		"--iptables-min-sync-period=100ms",
		"--conntrack-max-per-core=0", // The limit is the whole machine's.
		"--oom-score-adj=0",
		"--v=2",
	}
	if o.Backend == NFTables && slices.Contains([]string{"1.29", "1.30"}, version[:min(len(version), 4)]) {
		args = append(args, "--feature-gates=NFTablesProxyMode=true")
	}
	cmd := c.Command(toolVersion(t, "kube-proxy", version), append(args, o.Flags...)...)
	cmd.Env = append(cmd.Env, "PATH="+p.wrappers+":"+os.Getenv("PATH"))
	p.Process = c.StartCommand(t, cmd)
	if !slices.ContainsFunc(o.Flags, func(f string) bool { return strings.HasPrefix(f, "--metrics-bind-address") }) {
		p.Eventually(t, func() error {
			_, _, err := c.Get(ProxyMetricsURL + "/proxyMode")
			return err
		})
	}
	return p
}

// The wrappers come first on kube-proxy's PATH. They choose the iptables
// variant, and refuse a family's transactions while its marker file exists.
// Probes and listings still work, as they do when a kernel rejects a rule.
const (
	restoreWrapper = `#!/bin/sh
if [ -e '%[1]s' ] && [ "$1" != --version ]; then
	echo 'the lab fails this write' >&2
	exit 1
fi
if [ -e '%[1]s.quick' ] && [ "$1" != --version ]; then
	# After a listing, version 1.8.9 no longer searches a list of the chains for each rule.
	rm '%[1]s.quick'
	sed '/^\*nat$/a -S' | '%[2]s' "$@"
	exit
fi
exec '%[2]s' "$@"
`
	nftWrapper = `#!/bin/sh
if [ "$1" != -f ] || { [ ! -e '%[1]s' ] && [ ! -e '%[2]s' ]; }; then
	exec '%[3]s' "$@"
fi
input=$(cat)
case $input in
*' ip kube-proxy'*) marker='%[1]s' ;;
*' ip6 kube-proxy'*) marker='%[2]s' ;;
*) marker= ;;
esac
if [ -e "$marker" ]; then
	echo 'the lab fails this write' >&2
	exit 1
fi
printf '%%s\n' "$input" | '%[3]s' "$@"
`
)

func (p *Proxy) writeWrappers(t TB) {
	t.Helper()
	scripts := map[string]string{
		"nft": fmt.Sprintf(nftWrapper, p.marker(inet.IPv4), p.marker(inet.IPv6), Tool(t, "nft")),
	}
	for _, f := range inet.Families() {
		name, variant := pick(f, "iptables", "ip6tables"), p.Backend.IPTables(f)
		for _, suffix := range []string{"", "-save"} {
			must(t, os.Symlink(Tool(t, variant+suffix), filepath.Join(p.wrappers, name+suffix)))
		}
		scripts[name+"-restore"] = fmt.Sprintf(restoreWrapper, p.marker(f), Tool(t, variant+"-restore"))
	}
	for name, script := range scripts {
		WriteScript(t, filepath.Join(p.wrappers, name), script)
	}
}

// WriteScript writes an executable file that can be run at once.
func WriteScript(t TB, path, script string) {
	t.Helper()
	// A child forked meanwhile would hold it open for writing, and exec would fail with ETXTBSY.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	must(t, os.WriteFile(path, []byte(script), 0o700))
}

func (p *Proxy) marker(f inet.Family) string { return filepath.Join(p.wrappers, "fail-"+f.String()) }

// FailWrites makes a family's iptables-restore and nft transactions fail.
// IPVS's own tables are written over netlink, and are not affected.
func (p *Proxy) FailWrites(t TB, f inet.Family) {
	t.Helper()
	must(t, os.WriteFile(p.marker(f), nil, 0o600))
}

// AllowWrites undoes [Proxy.FailWrites]. kube-proxy tries again at the family's
// next change, or after its sync period.
func (p *Proxy) AllowWrites(t TB, f inet.Family) {
	t.Helper()
	must(t, os.RemoveAll(p.marker(f)))
}

// Healthz returns the status code and body of kube-proxy's own /healthz.
func (p *Proxy) Healthz(t TB) (int, string) {
	t.Helper()
	code, body, err := p.ns.Get(ProxyHealthURL + "/healthz")
	must(t, err)
	return code, string(body)
}

// Metrics scrapes kube-proxy.
func (p *Proxy) Metrics(t TB) Metrics {
	t.Helper()
	return p.ns.Scrape(t, ProxyMetricsURL+"/metrics")
}

// AwaitRule waits until a family's rules mention text, such as an endpoint's address.
func (p *Proxy) AwaitRule(t TB, f inet.Family, text string) {
	t.Helper()
	p.Eventually(t, func() error {
		rules, err := p.ns.Rules(p.Backend, f)
		if err == nil && !strings.Contains(rules, text) {
			return fmt.Errorf("the %v rules lack %q:\n%s", f, text, rules)
		}
		return err
	})
}

func wantOK(url string, code int, body []byte) error {
	if code != http.StatusOK {
		return fmt.Errorf("%s: HTTP %d: %s", url, code, body)
	}
	return nil
}
