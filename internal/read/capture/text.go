package capture

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"regexp"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	byteOrderMark = "\ufeff"
	noBreakSpace  = "\u00a0"
	// binaryMark is in nearly every binary file, and in no text.
	binaryMark = "\x00\x00"
)

// escapes matches a terminal's control sequences: colours and cursor moves,
// window titles, and the short ones.
var escapes = regexp.MustCompile(`\x1b(\[[0-?]*[ -/]*[@-~]|\][^\a\x1b]*(\a|\x1b\\)|[ -/]*[0-~])`)

// nameOf returns what to call path in a message.
func nameOf(path string) string {
	if path == "-" {
		return "standard input"
	}
	return path
}

// lineError is a fault at a line of a file.
type lineError struct {
	line int
	text string
}

func (e *lineError) Error() string { return fmt.Sprintf("%d: %s", e.line, e.text) }

func errorAt(text []byte, offset int, format string, args ...any) error {
	return &lineError{lineOf(text, offset), fmt.Sprintf(format, args...)}
}

// lineOf returns the number of the line at offset, or of the last line.
func lineOf(text []byte, offset int) int {
	return 1 + bytes.Count(text[:max(min(offset, len(text)-1), 0)], []byte{'\n'})
}

// inFile puts a file's name before an error, once.
func inFile(path string, err error) error {
	if _, ok := errors.AsType[*lineError](err); ok {
		return fmt.Errorf("%s:%w", nameOf(path), err)
	}
	if e, ok := errors.AsType[*fs.PathError](err); ok {
		err = e.Err
	}
	return fmt.Errorf("%s: %w", nameOf(path), err)
}

// readText returns a file as UTF-8 with plain line feeds and no terminal codes.
// Lines keep their numbers.
func readText(path string) ([]byte, error) {
	in, err := open(path)
	if err != nil {
		return nil, err
	}
	defer in.close()
	return decode(in.reader(), in.size)
}

// decode reads text of about the given size.
func decode(r io.Reader, size int64) ([]byte, error) {
	in := bufio.NewReader(transform.NewReader(r, unicode.BOMOverride(transform.Nop)))
	switch head, err := in.Peek(512); {
	case bytes.HasPrefix(head, []byte(gzipMagic)):
		return nil, errors.New("compressed: if it is a snapshot give it with --snapshot, and otherwise unpack it first")
	case isTar(head):
		return nil, errors.New("an archive: if it is a snapshot give it with --snapshot, and otherwise unpack it first")
	case bytes.Contains(head, []byte(binaryMark)):
		return nil, errors.New("not a text file; if it is an archive, unpack it first")
	case err != nil && !errors.Is(err, io.EOF):
		return nil, err
	}
	all := bytes.NewBuffer(make([]byte, 0, size+bytes.MinRead))
	if _, err := all.ReadFrom(in); err != nil {
		return nil, err
	}
	raw := all.Bytes()
	if i := bytes.Index(raw, []byte(binaryMark)); i >= 0 {
		return nil, errorAt(raw, i, "binary data in a text file")
	}
	if bytes.IndexByte(raw, '\n') < 0 {
		raw = bytes.ReplaceAll(raw, []byte{'\r'}, []byte{'\n'})
	}
	text := raw[:0] // lines only shrink
	for line := range bytes.Lines(raw) {
		line, ended := bytes.CutSuffix(line, []byte{'\n'})
		text = append(text, asShown(line)...)
		if ended {
			text = append(text, '\n')
		}
	}
	return text, nil
}

// asShown returns what a terminal shows of a line.
func asShown(line []byte) []byte {
	if bytes.IndexByte(line, 0) >= 0 {
		line = bytes.ReplaceAll(line, []byte{0}, nil)
	}
	// Chat programs and wikis keep indentation with these.
	if bytes.Contains(line, []byte(noBreakSpace)) {
		line = bytes.ReplaceAll(line, []byte(noBreakSpace), []byte{' '})
	}
	if bytes.IndexByte(line, 0x1b) >= 0 {
		line = escapes.ReplaceAll(line, nil)
	}
	// What follows a carriage return is written over what came before.
	line = bytes.TrimRight(line, "\r")
	line = line[bytes.LastIndexByte(line, '\r')+1:]
	// Files that were joined keep their marks.
	return bytes.TrimLeft(line, byteOrderMark)
}
