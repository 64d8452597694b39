package main

import (
	"fmt"
	"path/filepath"
	"time"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// whatIf measures preflight and diff against check, on a plain node and on one whose firewall stops every Service.
func (w *workload) whatIf(t lab.TB, b lab.Backend) (c column) {
	w.nodes++
	n := &node{Cluster: w.api.AddWiredNode(t, fmt.Sprint("bench-", w.nodes)), backend: b}
	n.startProxy(t)
	n.startExporter(t)
	live := []string{"--kubeconfig=" + n.exporter.Kubeconfig}
	measure := func(code int, args ...string) (memory int, took time.Duration) {
		var times []time.Duration
		for range 3 {
			peak, took := n.commandThatExits(t, code, args...)
			memory, times = max(memory, peak), append(times, took)
		}
		return memory, median(times)
	}
	add := func(name string, base time.Duration, code int, args ...string) {
		memory, took := measure(code, args...)
		c.add(name, "%.1f (%s ÷ %s); %d MiB", took.Seconds()/base.Seconds(), short(took), short(base), (n.peak()+memory)>>20)
	}
	snapshot := func(name string) string {
		file := filepath.Join(n.Dir, name)
		n.command(t, append([]string{"snapshot", "--file=" + file}, live...)...)
		return file
	}
	preflight := append([]string{"preflight", "--to-mode=nftables"}, live...)

	_, check := measure(0, append([]string{"check"}, live...)...)
	add("`preflight` ÷ `check`", check, 0, preflight...)
	before := snapshot("before")
	for range 100 {
		w.change(t)
	}
	n.awaitProxy(t)
	_, checkSaved := measure(0, "check", "--snapshot="+before)
	add("`diff` after 100 changes ÷ `check` of a snapshot", checkSaved, 0, "diff", before, snapshot("changed"))

	firewall := map[bool]lab.Backend{true: lab.IPTablesNFT, false: b}[b == lab.NFTables]
	for _, f := range inet.Families() {
		n.Run(t, firewall.IPTables(f), "-P", "FORWARD", "DROP")
	}
	add("`preflight` under a policy of drop ÷ `check` without", check, map[bool]int{true: 0, false: 1}[b == lab.NFTables], preflight...)
	add("`diff` across that policy ÷ `check` of a snapshot", checkSaved, 1, "diff", before, snapshot("closed"))
	n.stopExporter(t, 0)
	return c
}
