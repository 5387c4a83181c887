import java.nio.charset.StandardCharsets;

public class Tokens {
    public static String basic(String user, String password) {
        byte[] pair = (user + ":" + password).getBytes(StandardCharsets.UTF_8);
        return "Basic " + javax.xml.bind.DatatypeConverter.printBase64Binary(pair);
    }
}
