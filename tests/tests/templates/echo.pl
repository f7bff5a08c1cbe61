# Listens on loopback only. It answers HTTP with the request's own head, echoes after an upgrade,
# and echoes anything else until its end.
use IO::Socket::INET;
$| = 1;
my $listener = IO::Socket::INET->new(LocalAddr => "127.0.0.1:8000", Listen => 16) or die $!;
print "ready\n";
while (my $client = $listener->accept) {
    next if fork;
    sysread $client, my $head, 65536;
    if ($head =~ /^upgrade: websocket/im) {
        print $client "HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n";
    } elsif ($head =~ /^GET/) {
        print $client "HTTP/1.1 200 OK\r\nSet-Cookie: a=b; Domain=localhost; Path=/\r\n\r\n$head";
        exit;
    } else {
        print $client $head;
    }
    print $client $_ while sysread $client, $_, 65536;
    exit;
}
