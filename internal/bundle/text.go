// Package bundle reads the files of a support bundle as people really save them.
package bundle

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"regexp"

	"golang.org/x/text/encoding/unicode"
)

// MaxSize is the largest file that is read. The rules of 5,000 Services take a few tens of MiB.
const MaxSize = 512 << 20

const (
	byteOrderMark = "\ufeff"
	// headSize is how much is looked at to tell the encoding.
	headSize = 512
)

// escapes matches a terminal's control sequences: colours and cursor moves,
// window titles, and the short ones.
var escapes = regexp.MustCompile(`\x1b(\[[0-?]*[ -/]*[@-~]|\][^\a\x1b]*(\a|\x1b\\)|[ -/]*[0-~])`)

// Name returns what to call path in a message.
func Name(path string) string {
	if path == "-" {
		return "standard input"
	}
	return path
}

// ReadText returns a file, or standard input for "-", as UTF-8 with plain line
// feeds and no terminal codes. Lines keep their numbers. An error names the file.
func ReadText(path string) ([]byte, error) {
	raw, err := readFile(path)
	if err != nil {
		if e, ok := errors.AsType[*fs.PathError](err); ok {
			err = e.Err
		}
		return nil, fmt.Errorf("%s: %w", Name(path), err)
	}
	text, err := decode(raw)
	if err != nil {
		return nil, fmt.Errorf("%s:%w", Name(path), err)
	}
	return text, nil
}

func readFile(path string) ([]byte, error) {
	f := os.Stdin
	if path != "-" {
		var err error
		if f, err = os.Open(path); err != nil {
			return nil, err
		}
		defer f.Close()
	}
	if info, err := f.Stat(); err == nil && info.Mode().IsRegular() && info.Size() > MaxSize {
		return nil, tooLarge(MaxSize)
	}
	return readAll(f, MaxSize)
}

func tooLarge(limit int) error { return fmt.Errorf("larger than the limit of %d MiB", limit>>20) }

// readAll reads in chunks, so that an endless pipe costs the limit and no copying.
func readAll(r io.Reader, limit int) ([]byte, error) {
	in := bufio.NewReader(r)
	head, err := in.Peek(headSize)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	if _, wide := endianness(head); !wide && bytes.IndexByte(head, 0) >= 0 {
		return nil, errors.New("not a text file; if it is an archive, unpack it first")
	}
	if len(head) < headSize {
		return head, nil // a terminal gives its end of file only once
	}
	var chunks [][]byte
	for size := 0; ; {
		chunk := make([]byte, 1<<20)
		n, err := io.ReadFull(in, chunk)
		chunks, size = append(chunks, chunk[:n]), size+n
		switch {
		case size > limit:
			return nil, tooLarge(limit)
		case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
			return bytes.Join(chunks, nil), nil
		case err != nil:
			return nil, err
		}
	}
}

// endianness recognises UTF-16 by its mark, or else by the zero half of each ASCII character.
func endianness(data []byte) (e unicode.Endianness, wide bool) {
	switch {
	case bytes.HasPrefix(data, []byte{0xff, 0xfe}):
		return unicode.LittleEndian, true
	case bytes.HasPrefix(data, []byte{0xfe, 0xff}):
		return unicode.BigEndian, true
	}
	units := min(len(data), headSize) / 2
	var little, big int
	for i := range units {
		switch first, second := data[2*i], data[2*i+1]; {
		case first != 0 && second == 0:
			little++
		case first == 0 && second != 0:
			big++
		}
	}
	if big > little {
		return unicode.BigEndian, big > units/2
	}
	return unicode.LittleEndian, little > units/2
}

// lineError is a fault at a line. Its text is made to follow "name:".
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

func decode(raw []byte) ([]byte, error) {
	if e, wide := endianness(raw); wide {
		odd := len(raw)%2 == 1
		// The decoder replaces what is invalid, and never fails.
		raw, _ = unicode.UTF16(e, unicode.IgnoreBOM).NewDecoder().Bytes(raw)
		if odd {
			return nil, errorAt(raw, len(raw), "truncated in the middle of a UTF-16 character")
		}
	}
	if i := bytes.IndexByte(raw, 0); i >= 0 {
		return nil, errorAt(raw, i, "binary data, or a second encoding, in a text file")
	}
	if bytes.IndexByte(raw, '\n') < 0 {
		raw = bytes.ReplaceAll(raw, []byte{'\r'}, []byte{'\n'})
	}
	text := raw[:0] // lines only shrink
	for line := range bytes.Lines(raw) {
		line, ended := bytes.CutSuffix(line, []byte{'\n'})
		text = append(text, cleanLine(line)...)
		if ended {
			text = append(text, '\n')
		}
	}
	return text, nil
}

func cleanLine(line []byte) []byte {
	if bytes.IndexByte(line, 0x1b) >= 0 {
		line = escapes.ReplaceAll(line, nil)
	}
	// On a terminal, what follows a carriage return is written over what came before.
	line = bytes.TrimRight(line, "\r")
	line = line[bytes.LastIndexByte(line, '\r')+1:]
	// Files that were joined keep their marks.
	return bytes.TrimLeft(line, byteOrderMark)
}
