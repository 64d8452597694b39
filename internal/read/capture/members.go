package capture

import (
	"archive/tar"
	"bufio"
	"bytes"
	"cmp"
	"compress/gzip"
	"errors"
	"io"
	"path"
)

const gzipMagic = "\x1f\x8b"

// isTar reports whether a file starts as an archive does: https://www.gnu.org/software/tar/manual/html_node/Standard.html
func isTar(head []byte) bool {
	const magicAt = 257
	return len(head) > magicAt && bytes.HasPrefix(head[magicAt:], []byte("ustar"))
}

// unpacked returns the archive in a snapshot file. A browser may have unpacked it already, and a shell or an editor may
// have added a line after it.
func unpacked(r io.Reader) (io.Reader, error) {
	in := bufio.NewReader(r)
	head, _ := in.Peek(512) // an error comes again with the first read
	switch {
	case isTar(head):
		return in, nil
	case len(head) == 0 || head[0] != gzipMagic[0]:
		return nil, errNotSnapshot
	}
	packed, err := gzip.NewReader(in)
	if err != nil {
		return nil, err
	}
	packed.Multistream(false)
	return packed, nil
}

// eachMember calls read for each file in a snapshot.
func eachMember(r io.Reader, read func(name string, content io.Reader) error) error {
	archive, err := unpacked(r)
	if err != nil {
		return err
	}
	stream := &limited{archive, maxSize}
	files := tar.NewReader(stream)
	// A sparse file is larger than its share of the stream, so the sizes are added up as well.
	for left := int64(maxSize); ; {
		header, err := files.Next()
		if errors.Is(err, io.EOF) {
			// The checksum comes last.
			_, err = io.Copy(io.Discard, stream)
			return err
		}
		if err != nil {
			return err
		}
		if left -= header.Size; left < 0 {
			return errTooLarge
		}
		if header.Typeflag != tar.TypeReg {
			continue
		}
		err = read(path.Base(header.Name), files)
		// A fault of the stream comes before any that it caused in a file.
		if _, streamErr := io.Copy(io.Discard, io.LimitReader(files, 1)); cmp.Or(streamErr, err) != nil {
			return cmp.Or(streamErr, err)
		}
	}
}

// unpacksTooLarge finds out before any memory is spent on the content.
func unpacksTooLarge(r io.Reader) bool {
	return errors.Is(eachMember(r, func(string, io.Reader) error { return nil }), errTooLarge)
}
