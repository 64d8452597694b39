package capture

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/flate"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
)

const (
	// maxSize is the most that a file may hold, or a snapshot unpack to. The rules
	// of 5,000 Services take a few tens of MiB.
	maxSize = 512 << 20
	// maxHeld is the most that a pipe may hold once it is compressed. Rules and objects shrink to under a fifth.
	maxHeld = 200 << 20
)

var (
	errTooLarge     = fmt.Errorf("larger than the limit of %d MiB", maxSize>>20)
	errPipeTooLarge = fmt.Errorf("too large for a pipe, which may hold %d MiB when compressed; give a file", maxHeld>>20)
)

// input is a file of at most maxSize bytes.
type input struct {
	size int64
	// reader returns a reader from the start, each time.
	reader func() io.Reader
	close  func()
}

// open opens a file, or standard input for "-".
func open(path string) (*input, error) {
	f := os.Stdin
	if path != "-" {
		var err error
		if f, err = os.Open(path); err != nil {
			return nil, err
		}
	}
	closeFile := func() { _ = f.Close() }
	switch info, err := f.Stat(); {
	case err != nil || !info.Mode().IsRegular():
		defer closeFile()
		return hold(f)
	case info.Size() > maxSize:
		closeFile()
		return nil, errTooLarge
	default:
		return &input{info.Size(), func() io.Reader { return io.NewSectionReader(f, 0, info.Size()) }, closeFile}, nil
	}
}

// hold reads a pipe to its end. It keeps it compressed, so that one which turns out too large takes little of the
// memory that a command shares with the exporter. A container may have nowhere to write a file.
func hold(pipe io.Reader) (*input, error) {
	var held blocks
	buffer := bufio.NewWriterSize(&held, 1<<20)
	packer, _ := flate.NewWriter(buffer, flate.BestSpeed) // fails only for a level that doesn't exist
	size, err := io.Copy(packer, &limited{pipe, maxSize})
	reader := func() io.Reader { return flate.NewReader(new(slices.Clone(held.all))) }
	return &input{size, reader, func() {}}, cmp.Or(err, packer.Close(), buffer.Flush())
}

// blocks keeps what is written to it. Unlike a buffer it never needs twice the room.
type blocks struct {
	all  net.Buffers
	size int
}

func (b *blocks) Write(p []byte) (int, error) {
	if b.size += len(p); b.size > maxHeld {
		return 0, errPipeTooLarge
	}
	b.all = append(b.all, bytes.Clone(p))
	return len(p), nil
}

// limited fails past its limit, where an [io.LimitedReader] would seem to end.
type limited struct {
	io.Reader
	left int64
}

func (l *limited) Read(p []byte) (int, error) {
	n, err := l.Reader.Read(p)
	if l.left -= int64(n); l.left < 0 {
		return 0, errTooLarge
	}
	return n, err
}
