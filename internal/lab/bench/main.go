// Command bench measures the exporter beside kube-proxy and the stock dump
// tools, and prints the tables of docs/performance.md.
package main

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"proxyhealth_exporter/internal/lab"
)

type settings struct {
	idle, churn time.Duration
	awkward     bool
}

// auditPolicy logs each request of the two clients once.
const auditPolicy = `{"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [
	{"level": "Metadata", "users": ["exporter", "kube-proxy"], "omitStages": ["ResponseStarted", "ResponseComplete"]}]}`

func main() {
	var s settings
	sizes := flag.String("sizes", "500,5000", "numbers of dual-stack Services, in rising order")
	backends := flag.String("backends", "nftables,iptables-nft,iptables-legacy", "backends to measure")
	flag.DurationVar(&s.idle, "idle", 2*time.Minute, "how long to watch the idle exporter; Go collects garbage every two minutes")
	flag.DurationVar(&s.churn, "churn", 30*time.Second, "how long each spell of one endpoint change a second lasts")
	flag.BoolVar(&s.awkward, "awkward", false, "add a Service with 5,000 endpoints, and 100,000 rules of another program")
	streaming := flag.Bool("streaming", false, "use an API server that can stream lists")
	flag.Parse()

	lab.Isolate()
	os.Exit(lab.Run(func(t lab.TB) {
		files := lab.NewNamespace(t)
		audit := filepath.Join(files.Dir, "audit.log")
		start := lab.New
		if *streaming {
			start = lab.NewStreaming
		}
		c := start(t, "--audit-log-path="+audit, "--audit-policy-file="+files.WriteFile(t, "policy.json", auditPolicy))
		w := &workload{api: c.API}
		for size := range strings.SplitSeq(*sizes, ",") {
			n, err := strconv.Atoi(size)
			if err != nil || n < w.services || n < 2 {
				t.Fatalf("-sizes: %q is not the next in a rising list of numbers", size)
			}
			w.grow(t, n, s.awkward)
			var results []result
			for backend := range strings.SplitSeq(*backends, ",") {
				code := lab.Run(func(t lab.TB) {
					t.Logf("measuring %s at %d Services", backend, n)
					r := run{settings: s, workload: w, audit: audit, backend: lab.Backend(backend)}
					r.node = c.AddNode(t, fmt.Sprintf("%s-%d", backend, n))
					results = append(results, r.measure(t))
					printTable(os.Stderr, n, results[len(results)-1:])
				})
				if code != 0 {
					t.Errorf("%s at %d Services failed", backend, n)
				}
			}
			printTable(os.Stdout, n, results)
		}
	}))
}
