package main

import (
	"fmt"
	"strings"
	"time"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/lab/vm"
)

const ipvsServices = 1000

// ipvs runs [settings.ipvsGuest] in the virtual machine, whose kernel has IPVS.
func (s settings) ipvs(t lab.TB) {
	w := newWorkload(t, s.streaming)
	w.grow(t, ipvsServices)
	const processors = 2 // with one, a sync of kube-proxy's takes longer than stale-after
	for line := range strings.Lines(vm.RunBeside(t, w.cluster, processors, nil, "-churn="+s.churn.String())) {
		if strings.HasPrefix(line, "|") {
			fmt.Print(line)
		}
	}
}

func (s settings) ipvsGuest(t lab.TB) {
	// kube-proxy sets its sysctls before anything would load it.
	vm.Modprobe(t, lab.NewNamespace(t), "nf_conntrack")
	w := &workload{api: vm.API(t), services: ipvsServices}
	s.backends = []lab.Backend{lab.IPVS}
	s.table(t, fmt.Sprint(ipvsServices, " Services, emulated"), func(t lab.TB, b lab.Backend) (c column) {
		n := w.addNode(t, b)
		n.startProxy(t)
		c.add("Start to first verdict", "%s", short(n.startExporter(t)))
		c.addShares("CPU at one endpoint change a second ÷ kube-proxy's", n.sharesDuring(t, func() {
			w.churn(t, rounds*s.churn, time.Second)
		}))
		n.awaitExporter(t, true)
		n.stopExporter(t, 0)
		c.addMemory(n.memory, n.proxy.Usage(t).PeakRSS)
		return c
	})
}
