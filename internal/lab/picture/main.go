// Command picture breaks a node under a real kube-proxy, and takes pictures of its /status with Chromium: healthy.png,
// blocked.png and stale.png, in the directory that it is given. It also prints what check says of the stale node.
package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

func main() {
	if len(os.Args) != 2 {
		fmt.Fprintln(os.Stderr, "usage: picture DIRECTORY")
		os.Exit(2)
	}
	lab.Isolate()
	os.Exit(lab.Run(func(t lab.TB) { takePictures(t, os.Args[1]) }))
}

func takePictures(t lab.TB, dir string) {
	c := lab.New(t)
	for i, name := range strings.Fields("cart catalog checkout ledger mail orders payments reviews search sessions stock web") {
		c.Apply(t, lab.Service(name), lab.Slice(name, inet.IPv4, 2*i, 2*i+1), lab.Slice(name, inet.IPv6, 2*i, 2*i+1))
	}
	e := c.StartExporter(t, lab.ExporterOptions{})
	c.StartProxy(t, lab.ProxyOptions{Backend: lab.NFTables})
	take := func(name string) {
		args := []string{
			"--headless", "--disable-gpu", "--hide-scrollbars", "--window-size=1100,720", "--user-data-dir=" + c.Dir + "/browser",
			"--no-sandbox", // the lab's root can't have one, and the browser reaches nothing but the exporter
			"--screenshot=" + filepath.Join(dir, name+".png"), e.URL + "/status",
		}
		c.Run(t, lab.Tool(t, "chromium"), args...)
	}
	e.AwaitSynced(t)
	take("healthy")

	c.Run(t, "nft", "add table ip guard; add chain ip guard gate { type filter hook forward priority 0; policy drop; }")
	e.Eventually(t, func() error { return e.Metrics(t).WantSome("proxyhealth_blocked_frontends") })
	take("blocked")
	c.Run(t, "nft", "delete table ip guard")
	e.AwaitSynced(t)

	c.Run(t, "nft", "flush map ip6 kube-proxy service-ips")
	e.AwaitFault(t, inet.IPv6, "missing_service")
	take("stale")
	// It exits with 1, as it should.
	out, _ := c.Try("", lab.ExporterBinary(t), "check", "--node-name="+c.Name, "--kubeconfig="+e.Kubeconfig)
	fmt.Print(out)
}
