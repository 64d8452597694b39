package e2e

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// TestThePageTellsTheStory follows a node from its boot through a wipe and a block.
func TestThePageTellsTheStory(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	c.Apply(t, append(lab.App("web", 2), lab.App("cart", 1)...)...)
	e := c.StartExporter(t, lab.ExporterOptions{})
	shows := func(patterns ...string) (page string) {
		t.Helper()
		e.Eventually(t, func() error {
			_, page = e.Get(t, "/status")
			for _, pattern := range patterns {
				if !regexp.MustCompile(pattern).MatchString(page) {
					return fmt.Errorf("the page lacks %s:\n%s", pattern, page)
				}
			}
			return nil
		})
		return page
	}
	e.Await(t, lab.Stale, lab.Stale)
	proxy := c.StartProxy(t, lab.ProxyOptions{Backend: lab.NFTables})
	e.AwaitSynced(t)
	if page := shows("<h1>Service rules are healthy"); strings.Contains(page, "repaired") {
		t.Errorf("kube-proxy's first sync is called a repair:\n%s", page)
	}

	c.Run(t, "nft", "add table ip guard; add chain ip guard gate { type filter hook forward priority 0; policy drop; }")
	page := shows(
		`<h1>IPv4 connections from pods to 2 of 3 Services are blocked: .*<code>gate</code> was added by <code>nft</code>`,
		`<h2 class="blocked">IPv4 <span class="state">blocked<`, `<pre>[^<]*policy drop`, `href="#firewall"`,
		`IPv4: healthy →</span> <span class="state">blocked<`)
	if sentences := regexp.MustCompile(`(?s)<pre>.*?</pre>`).ReplaceAllString(page, ""); strings.Contains(sentences, "policy drop") {
		t.Errorf("a rule stands inside a sentence:\n%s", page)
	}
	c.Run(t, "nft", "delete table ip guard")
	const unblocked = `([\d:]+) UTC, IPv4: blocked →</span> <span class="state">healthy<`
	shows(`IPv4 <span class="state">healthy</span> <span class="dim">since ` + regexp.MustCompile(unblocked).FindStringSubmatch(shows(unblocked))[1])

	proxy.Freeze()
	defer proxy.Thaw()
	c.Run(t, "nft", "flush map ip6 kube-proxy service-ips")
	e.AwaitFault(t, inet.IPv6, "missing_service")
	shows(`<h1>No IPv6 Service works: <code>service-ips</code> was emptied by <code>nft</code> at \d\d:`,
		`(?s)2 Services wrong.*default/cart.*default/web`)
}
