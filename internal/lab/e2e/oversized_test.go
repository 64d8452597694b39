package e2e

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/rand"
	"errors"
	"io"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"proxyhealth_exporter/internal/lab"
)

// repeated is a text without end.
type repeated string

func (r repeated) Read(p []byte) (int, error) {
	return copy(p, bytes.Repeat([]byte(r), len(p)/len(r)+1)), nil
}

// A command shares the exporter's container, so the memory that it takes can get the exporter killed.
func TestOversizedInputIsRefusedCheaply(t *testing.T) {
	t.Parallel()
	var snapshot bytes.Buffer
	packed, err := gzip.NewWriterLevel(&snapshot, gzip.BestSpeed)
	must(t, err)
	files := tar.NewWriter(packed)
	must(t, files.WriteHeader(&tar.Header{Name: "objects.json", Size: 500 << 20}))
	_, err = io.CopyN(files, repeated(" "), 500<<20)
	must(t, errors.Join(err, files.WriteHeader(&tar.Header{Name: "host.json", Size: 20 << 20}), packed.Close()))

	for _, tc := range []struct {
		flag, want string
		input      io.Reader
	}{
		{"--rules=-", "larger than the limit of 512 MiB", repeated("-A FORWARD -j ACCEPT\n")},
		{"--rules=-", "too large for a pipe", rand.Reader},
		{"--snapshot=-", "unpacks to more than the limit of 512 MiB", &snapshot},
	} {
		cmd := exec.CommandContext(t.Context(), lab.ExporterBinary(t), "check", tc.flag)
		cmd.Stdin = tc.input
		out, _ := cmd.CombinedOutput()
		peak := cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss >> 10
		t.Logf("%s: %d MiB", tc.want, peak)
		if cmd.ProcessState.ExitCode() != 2 || !strings.Contains(string(out), tc.want) || peak > 300 {
			t.Errorf("%v after %d MiB: %s", cmd.ProcessState, peak, out)
		}
	}
}
