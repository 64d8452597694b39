package main

import (
	"math"
	"strconv"
	"time"

	"proxyhealth_exporter/internal/lab"
)

const (
	minSyncRounds = 6
	// wantedMargin is half the width of the interval at which the rounds end.
	wantedMargin = 0.02
	// turnLength is about how long the two kube-proxies work in each half of a round.
	turnLength = 4 * time.Second
)

// sync measures what the exporter adds to the CPU time of a sync of kube-proxy, with its children.
//
// A shared machine's speed drifts by far more than the effect. So two nodes' kube-proxies sync the same
// changes at the same time on the same core, and the exporter runs on each node by turns. A round is one
// turn on each, in which the machine's speed and any difference between the nodes cancel.
func (s settings) sync(t lab.TB, w *workload, b lab.Backend) (c column) {
	nodes := [2]*node{w.addNode(t, b), w.addNode(t, b)}
	for _, n := range nodes {
		// Once in each sync period, iptables mode deletes its unused chains. That can cost more than a
		// whole turn, and comes at another time on each node, so it is kept out of the rounds.
		n.startProxy(t, "--iptables-sync-period=1h")
		n.Run(t, "taskset", "--all-tasks", "--pid", "--cpu-list", "0", strconv.Itoa(n.proxy.PID()))
	}
	// A change comes when both have about finished with the last.
	warm := syncCosts(t, nodes, func() { w.churn(t, 2*time.Second, time.Second) })
	pace := max(warm[0]+warm[1], 100*time.Millisecond)

	var logRatios []float64
	var without time.Duration
	margin := math.Inf(1)
	var mean float64
	for start := time.Now(); len(logRatios) < minSyncRounds || margin > wantedMargin && time.Since(start) < s.syncLimit; {
		logRatio := 0.0
		for watched, n := range nodes {
			n.startExporter(t)
			cost := syncCosts(t, nodes, func() { w.churn(t, turnLength, pace) })
			n.stopExporter(t, 0)
			logRatio += math.Log(cost[watched].Seconds()/cost[1-watched].Seconds()) / 2
			without += cost[1-watched] / 2
		}
		logRatios = append(logRatios, logRatio)
		mean, margin = interval(logRatios)
		t.Logf("round %d: %.3f, so far %.3f ± %.3f", len(logRatios), math.Exp(logRatio), math.Exp(mean), margin)
	}
	c.add("kube-proxy's CPU for a sync, with ÷ without the exporter", "%.3f (%.3f to %.3f)",
		math.Exp(mean), math.Exp(mean-margin), math.Exp(mean+margin))
	c.add("Rounds, and CPU for a sync without it", "%d, %s", len(logRatios), short(without/time.Duration(len(logRatios))))
	return c
}

// syncCosts returns each kube-proxy's mean CPU time for the syncs that some work causes.
func syncCosts(t lab.TB, nodes [2]*node, work func()) (each [2]time.Duration) {
	syncs := func(n *node) float64 {
		return n.proxy.Metrics(t).Sum(t, "kubeproxy_sync_proxy_rules_duration_seconds_count")
	}
	var counts [2]float64
	for i, n := range nodes {
		counts[i], each[i] = syncs(n), n.proxy.Usage(t).CPU
	}
	work()
	for _, n := range nodes {
		n.awaitProxy(t)
	}
	for i, n := range nodes {
		each[i] = time.Duration(float64(n.proxy.Usage(t).CPU-each[i]) / (syncs(n) - counts[i]))
	}
	return each
}

// interval returns the mean of some samples, and half the width of its 95% confidence interval.
func interval(samples []float64) (mean, margin float64) {
	n := float64(len(samples))
	for _, x := range samples {
		mean += x / n
	}
	variance := 0.0
	for _, x := range samples {
		variance += (x - mean) * (x - mean) / (n - 1)
	}
	// This is within 1% of Student's t from six samples on.
	t := 1.96 + 2.4/(n-1) + 3/((n-1)*(n-1))
	return mean, t * math.Sqrt(variance/n)
}
