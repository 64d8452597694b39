package capture

import (
	"bytes"
	"context"
	"io"
	"os/exec"
	"regexp"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/read/kernel/nft"
)

// maxLoads bounds the nft programs that run at once, and so their memory.
const maxLoads = 4

// addNFT has the kernel parse the tables, and reads them back as it would a node's. A table of kube-proxy's with more
// than pieceSize chains for Services is loaded in pieces, and d.nftables then lacks most of those chains.
func (d *dumps) addNFT(ctx context.Context, blocks []nftBlock, pieceSize int) error {
	var first, rest []piece
	for _, b := range blocks {
		pieces := b.split(pieceSize)
		first, rest = append(first, pieces[0]), append(rest, pieces[1:]...)
	}
	loads, ctx := errgroup.WithContext(ctx)
	loads.SetLimit(min(runtime.GOMAXPROCS(0), maxLoads))
	loads.Go(func() (err error) {
		d.nftables, d.text.nftables, err = throughKernel(ctx, first, func(err error) {
			d.note("another program's table was not judged: %v", err)
		})
		return err
	})
	read := make([]*nft.Replayed, len(rest))
	for i := range rest {
		loads.Go(func() (err error) {
			_, read[i], err = throughKernel(ctx, rest[i:i+1], nil)
			return err
		})
	}
	if err := loads.Wait(); err != nil {
		return err
	}
	for i, p := range rest {
		d.text.nftables.TakeChains(read[i], p.chains)
	}
	for _, t := range d.text.nftables.Tables {
		d.tables = append(d.tables, t)
		if dataplane.BackendOf(t.ID) == dataplane.BackendNFTables {
			d.saved.Given[t.ID.Family] = true
		}
	}
	return nil
}

// throughKernel loads pieces of different tables into a throwaway network namespace. skipped is told why one that is
// not kube-proxy's could not be loaded.
func throughKernel(ctx context.Context, pieces []piece, skipped func(error)) (saved *nft.Saved, _ *nft.Replayed, _ error) {
	err := inNewNamespace(func() (err error) {
		for _, p := range pieces {
			if err := p.load(ctx); err != nil && p.isProxyTable() {
				return err
			} else if err != nil {
				skipped(err)
			}
		}
		saved, err = nft.Save(ctx)
		return err
	})
	if err != nil {
		return nil, nil, err
	}
	lines, w := io.Pipe()
	defer func() { _ = lines.Close() }()
	go func() {
		_, err := saved.WriteTo(w)
		w.CloseWithError(err)
	}()
	read, err := nft.Replay(lines)
	return saved, read, err
}

// load must be called within inNewNamespace.
func (b piece) load(ctx context.Context) error {
	program, err := exec.LookPath("nft")
	if err != nil {
		if program, err = exec.LookPath("/usr/sbin/nft"); err != nil {
			return b.errorf("reading nft output needs the nft program; install nftables, or %s", giveSnapshot)
		}
	}
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, program, "-f", "-")
	cmd.Stdin, cmd.Stderr = strings.NewReader(b.text), &stderr
	if err = cmd.Run(); err == nil {
		return nil
	}
	line := b.line
	message, _, _ := strings.Cut(strings.TrimSpace(stderr.String()), "\n")
	if m := regexp.MustCompile(`^[^:]*:(\d+):[\d-]+: Error: (.*)`).FindStringSubmatch(message); m != nil {
		n, _ := strconv.Atoi(m[1])
		line, message = b.lineOf(n), m[2]
	}
	// Only the machine's own root may raise a socket's buffer past net.core.wmem_max.
	if strings.Contains(message, "Message too long") {
		return b.errorf("table %s %.60q is too large to load without privileges; run as root, or %s",
			b.family, b.name, giveSnapshot)
	}
	if strings.Contains(message, "No such file or directory") {
		return b.file.errorf(line, "this refers to a chain or set that the file lacks, so it is partial, "+
			"or to a feature that this kernel lacks; %s, or %s", giveNFT, giveSnapshot)
	}
	return b.file.errorf(line, "nft can't load table %s %.60q: %q (%v); %s",
		b.family, b.name, message, err, giveSnapshot)
}
