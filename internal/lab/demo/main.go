// Command demo shows the exporter catching a fault that kube-proxy's own health
// check misses. It runs in throwaway namespaces, and leaves the host's firewall alone.
package main

import (
	"context"
	"flag"
	"fmt"
	"net"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"proxyhealth_exporter/internal/lab"
)

// listenerFD is where the isolated process finds the socket on the host.
const listenerFD = 3

func main() {
	keep := flag.Bool("keep-running", false, "stay up at the end, with the exporter reachable on the host's loopback")
	port := flag.Int("port", 19249, "the loopback port for --keep-running; 0 picks a free one")
	backend := flag.String("backend", string(lab.NFTables), "nftables, iptables-nft or iptables-legacy")
	flag.Parse()
	if flag.NArg() > 0 {
		fatal(fmt.Errorf("unexpected argument %q", flag.Arg(0)))
	}
	if !slices.Contains(lab.Backends(), lab.Backend(*backend)) {
		fatal(fmt.Errorf("--backend is %q, want one of %v", *backend, lab.Backends()))
	}

	host, err := isolate(*keep, *port)
	if err != nil {
		fatal(err)
	}
	// The kernel removes all that the lab started once this process ends.
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	go func() {
		<-signals
		fmt.Println("\nStopped. Nothing is left running.")
		os.Exit(0)
	}()

	os.Exit(lab.Run(func(t lab.TB) {
		s := tell(t, lab.Backend(*backend))
		if host == nil {
			fmt.Println("\nDone. To look around, run: make demo DEMOFLAGS=--keep-running")
			return
		}
		lab.NewRelay(t, host, func(ctx context.Context) (net.Conn, error) {
			return s.cluster.DialContext(ctx, "tcp", exporterAddr)
		})
		fmt.Printf("\nStill running, with IPv6 broken. Ctrl-C stops it.\n")
		for _, path := range []string{"/status", "/healthz", "/metrics"} {
			fmt.Printf("    http://%s%s\n", host.Addr(), path)
		}
		<-s.exporter.Done()
		t.Fatalf("the exporter ended")
	}))
}

// isolate enters the lab. If keep is set, it brings along a listener on the host's loopback.
func isolate(keep bool, port int) (net.Listener, error) {
	if !keep {
		lab.Isolate()
		return nil, nil
	}
	var files []*os.File
	if !lab.Isolated() {
		l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: port})
		if err != nil {
			return nil, fmt.Errorf("%w; choose another --port", err)
		}
		f, err := l.File()
		if err != nil {
			return nil, err
		}
		files = append(files, f)
	}
	lab.Isolate(files...)
	f := os.NewFile(listenerFD, "listener")
	defer f.Close()
	return net.FileListener(f)
}

func fatal(err error) {
	fmt.Fprintln(os.Stderr, "demo:", err)
	os.Exit(2)
}
